"""Comparing runs: HTML reports and TensorBoard's event files."""
