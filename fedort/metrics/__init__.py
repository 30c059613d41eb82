"""Metrics that judge a model: exactly on data in one place, and from statistics that add up across sites."""
