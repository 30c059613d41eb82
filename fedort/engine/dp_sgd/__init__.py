"""DP-SGD on a device: Poisson batches, each example's gradient clipped, and noise on their sum.

`learner` runs an algorithm on those noisy gradients alone. `gradients` computes the clipped sum, one example
at a time, or in one pass with the graph that `clipping_graph` derives.
"""
