"""Judges and applies a trained model outside a run."""
