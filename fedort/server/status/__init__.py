"""The server's read-only status page, metrics and health check."""
