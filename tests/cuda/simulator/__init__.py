"""Runs the CUDA back end without a GPU: its own .cu files, through its own launch code.

`machine` compiles kernels for the host and checks what they do. The other modules stand in for the
parts of CuPy, cuBLAS and torch that the back end calls. Nothing here gives a time.
"""
