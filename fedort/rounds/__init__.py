"""The vocabulary of a round: tasks, updates, checkpoints, local rules and early stopping."""
