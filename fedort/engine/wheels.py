"""The wheels that install as `onnxruntime`. An environment may hold only one."""

WHEELS = ("onnxruntime-training-cpu", "onnxruntime-training", "onnxruntime", "onnxruntime-gpu")
