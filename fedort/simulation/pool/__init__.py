"""The simulator's backend of worker processes on this machine."""
