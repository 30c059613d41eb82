"""Compression of the vectors that travel, in NumPy alone. docs/protocol.md gives the bytes."""
