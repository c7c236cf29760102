"""Chooses a port on loopback for a server that another process will start."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserve_port() -> Iterator[int]:
    """Yields a free port, which the kernel then gives to no other server and to no outgoing connection.

    A server that names the port and sets SO_REUSEADDR can still listen on it. Without the reservation, a run that
    starts at the same time could be given the port while that server is still importing its libraries.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        if sys.platform != "linux":  # only Linux lets the server bind an address that is bound already
            reservation.close()
        yield port
