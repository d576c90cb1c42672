"""Trained models: what they see of a problem, their file, and those that are shipped."""
