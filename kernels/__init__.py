"""Problems, devices, the kernel registry and the back ends. Internal: use `kernelpick`."""
