"""Exports a PyTorch module for training. It is imported only when a module has been passed."""
