"""Reads and writes text for people: files, tables and terminals."""
