"""The arithmetic of aggregation, in NumPy alone: sums, reducers, server rules and schedules."""
