"""Runs a PyTorch model's convolutions and products on the kernels that the selector picks."""

from ._compiler import backend
from ._explain import LayerReport
from ._optimized import explain, optimize

__all__ = ["LayerReport", "backend", "explain", "optimize"]
