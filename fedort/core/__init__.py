"""The types, errors and helpers that every layer shares."""
