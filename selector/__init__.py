"""Chooses kernels, and learns how to. It knows no kernel by name. Internal: use `kernelpick`."""
