"""Ports on loopback."""

import random
import socket
from collections.abc import Collection

from headrace.stackdir import HOST

# Below the ranges that systems give to outgoing connections, one of which could otherwise take the
# port of a service while it is stopped.
_RANGE = range(20_000, 32_000)


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def free_port(besides: Collection[int] = ()) -> int:
    candidates = random.SystemRandom().sample(_RANGE, len(_RANGE))
    return next(port for port in candidates if port not in besides and is_free(port))
