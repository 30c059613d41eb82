"""What the simulator and the server share: planning a run, resuming it, and recording each round."""
