"""Serve fastkge's ONNX exports on NumPy and ONNX Runtime alone. Only `writer` imports torch and onnx."""

from fastkge_export.errors import ExportError
from fastkge_export.predictor import Predictor

__all__ = ["ExportError", "Predictor"]
