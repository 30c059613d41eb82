"""Trains several small clients at once, without giving any of them its own copy of a weight matrix.

A dense layer's gradient is LᵀR, where L and R have a row for each example. So after some steps of a linear
optimizer, a client's matrix is a multiple of the global one plus a few such terms. The cohort then shares one
large product with the global matrix, and each client adds a small correction from its own rows.
"""
