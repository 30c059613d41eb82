"""Sweeps: simulating an experiment at each point of a grid."""
