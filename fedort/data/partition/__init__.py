"""Splits examples among clients."""
