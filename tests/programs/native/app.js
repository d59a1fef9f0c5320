// Hands a picture to model.onnx. With the argument "scrambled", it leaves the pixels interleaved.
const fs = require("fs");
const ort = require("onnxruntime-node");

async function main() {
  const session = await ort.InferenceSession.create("model.onnx");
  const pixels = fs.readFileSync("pixels.rgb");
  const area = pixels.length / 3;
  const data = new Float32Array(pixels.length);
  pixels.forEach((level, i) => {
    data[process.argv[2] === "scrambled" ? i : (i % 3) * area + Math.floor(i / 3)] = level / 255;
  });
  const { y } = await session.run({ x: new ort.Tensor("float32", data, [1, 3, 48, 64]) });
  console.log(y.dims.join("x"));
}

main();
