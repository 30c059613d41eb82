"""The coordinator: the state machine that decides the course of a run, without I/O."""
