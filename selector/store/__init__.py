"""Timings, models and pins: their records, files and database."""
