"""Turning examples into a model's input in the same way at every site."""
