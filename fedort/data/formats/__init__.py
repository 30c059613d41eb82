"""Readers for each kind of source: arrays, tables, pictures and Python's data sets."""
