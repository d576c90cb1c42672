"""Answers selects from memory: pins, measurements, the model, and estimates."""
