"""Picks the fastest convolution or matrix-product kernel for any shape, and runs it."""

__version__ = "0.1.0"
