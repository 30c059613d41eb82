"""Turning an ONNX file into a bundle that trains correctly, or refusing it by name."""
