"""Building and editing ONNX graphs as expressions, for `preparation` and `engine` alike."""
