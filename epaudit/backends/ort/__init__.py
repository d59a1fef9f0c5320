"""ONNX Runtime and its execution providers. Start at backend.py."""
