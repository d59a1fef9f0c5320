"""The ONNX specification as a runtime: onnx.reference, with corrections of our own."""
