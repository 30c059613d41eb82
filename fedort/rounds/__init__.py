"""What a round is made of: tasks, updates and checkpoints, local rules, and when a run stops."""
