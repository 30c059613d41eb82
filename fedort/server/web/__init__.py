"""The server's web port: the same service for browsers and for invited devices, and a page to join by."""
