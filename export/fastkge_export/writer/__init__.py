"""From PyTorch modules to the two graphs of an export. Needs torch, onnx and onnxscript."""
