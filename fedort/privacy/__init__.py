"""Differential privacy, for a client or for an example. docs/privacy.md states what it guarantees."""
