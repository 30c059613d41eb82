"""An experiment: its settings, overrides and validation."""
