"""Secure aggregation: SecAgg+ (Bell et al. 2020), as two state machines with no I/O.

Each device adds a mask of its own, and one for each neighbour, which that neighbour subtracts. It has shared
both secrets among its neighbours. They hand over the first for a device whose vector arrived, and the second
for one whose vector did not, and never both.

Only the adapters import this package: `secure.py` in `server`, `client` and `simulation`.
"""
