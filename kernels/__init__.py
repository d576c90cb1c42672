"""Problems, devices, the kernel registry and the back ends. Internal: use `kernelpick`."""

from . import affinity

# The native module's OpenMP counts the CPUs on loading, when another may have bound this thread.
with affinity.unbound():
    from .. import _native  # noqa: F401
