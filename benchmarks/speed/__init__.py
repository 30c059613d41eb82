"""The benchmarks: fedort, its peers and the bare loops, taking turns. docs/benchmarks.md has the method."""
