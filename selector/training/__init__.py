"""Turns timings into a model, and judges it."""
