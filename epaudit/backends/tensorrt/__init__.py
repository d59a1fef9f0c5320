"""TensorRT without ONNX Runtime, and what its provider shares with that."""
