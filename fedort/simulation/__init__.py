"""The simulator, which drives the coordinator with clients in worker processes."""
