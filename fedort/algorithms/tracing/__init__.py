"""The values that an algorithm computes with, and the tracer that turns its Python into a program."""

from fedort.algorithms.tracing import operators as operators  # which fills the table that a TracedTensor uses
