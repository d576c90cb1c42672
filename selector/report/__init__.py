"""The HTML report of a device's model."""
