"""The course of a run, as a state machine with no I/O and no clock."""
