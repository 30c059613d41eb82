"""Sharing examples out between clients."""
