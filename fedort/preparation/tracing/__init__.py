"""The shapes and values of a graph, learned by running it, and the builders that need them."""
