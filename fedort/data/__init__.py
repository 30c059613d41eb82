"""Reads examples, turns them into a model's input, and splits them among clients."""
