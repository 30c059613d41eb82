"""Waits for a server to listen, since some Flower programs give up if it is not up yet."""

import socket
import time


def await_listener(address: str) -> None:
    host, port = address.split(":")
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((host, int(port))) == 0:
                return
        time.sleep(0.05)
