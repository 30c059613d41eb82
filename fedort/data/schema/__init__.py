"""Infers and applies the schema, so that every site turns its examples into the same model input."""
