"""The forms in which vectors travel, in NumPy alone. docs/protocol.md gives the bytes."""
