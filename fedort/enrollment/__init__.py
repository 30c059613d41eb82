"""Issuing and revoking credentials."""
