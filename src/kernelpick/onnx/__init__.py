"""Runs ONNX models on the selected kernels, inside ONNX Runtime."""

from ._session import InferenceSession, library_path

__all__ = ["InferenceSession", "library_path"]
