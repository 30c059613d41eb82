"""`fedort demo`: a server and its clients on one machine."""
