"""The HTTP service. Its routes and settings are public; its modules are not."""
