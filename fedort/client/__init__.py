"""The device's side: it checks in with a server, trains, and sends its updates."""
