"""Client-level differential privacy. docs/privacy.md states what it guarantees."""
