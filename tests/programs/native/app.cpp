// A program on the C++ API, which asks for the runtime before main. Its model takes words and
// floats, and gives strings and a sequence of maps.
#include <onnxruntime_cxx_api.h>

#include <cstdio>

int main() {
    Ort::Env environment;
    Ort::Session session(environment, "model.onnx", Ort::SessionOptions());
    Ort::AllocatorWithDefaultOptions allocator;
    const char *inputs[] = {"words", "x"}, *outputs[] = {"same", "scores"};
    const char *words[] = {"caf\xc3\xa9 \"\\\n", "", "\xf0\x9f\x99\x82"};
    int64_t three[] = {3}, table[] = {2, 2};
    Ort::Value values[] = {
        Ort::Value::CreateTensor(allocator, three, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING),
        Ort::Value::CreateTensor<float>(allocator, table, 2)};
    values[0].FillStringTensor(words, 3);
    for (int i = 0; i < 4; i++) values[1].GetTensorMutableData<float>()[i] = i / 7.f;
    auto got = session.Run(Ort::RunOptions(), inputs, values, 2, outputs, 2);
    std::printf("%zu maps\n", got[1].GetCount());
}
