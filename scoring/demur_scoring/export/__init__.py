"""Writing model directories: checkpoint import, ONNX export and quantisation."""
