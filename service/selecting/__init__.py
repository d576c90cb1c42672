"""Answers selects, keeps each device's selector current, and counts what is asked."""
