"""A port that is chosen for a rank or a server stays free until that process listens on it."""

import socket
from contextlib import ExitStack

from harness.distributed.ports import reserve_port


def test_a_reserved_port_is_given_to_nobody_else():
    """The kernel chooses at random among a few thousand ports, so without the reservation some would be equal."""
    with ExitStack() as stack:
        reserved = {stack.enter_context(reserve_port()) for _ in range(500)}
        assert len(reserved) == 500
        for _ in range(500):
            with socket.create_server(("127.0.0.1", 0)) as other:
                assert other.getsockname()[1] not in reserved


def test_a_server_can_listen_on_a_reserved_port():
    with (
        reserve_port() as port,
        socket.create_server(("127.0.0.1", port)) as server,
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        accepted, address = server.accept()
        accepted.close()
        assert address == client.getsockname()
