"""Where a worker listens."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from headrace.errors import ConfigError
from headrace.stackdir import HOST

EVERYWHERE = ("0.0.0.0", "::")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Without a host, it is loopback. Raises ValueError."""
        try:
            parts = urlsplit(f"//{text.strip()}" if ":" in text else f"//:{text.strip()}")
            if parts.port is not None and not parts.path:
                return cls(parts.hostname or HOST, parts.port)
        except ValueError:
            pass
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9464")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self, purpose: str) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server(self, family=family)
        except OSError as error:
            raise ConfigError(f"cannot serve {purpose} on {self}: {error.strerror}; choose another") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def listen_nearby(self, purpose: str) -> socket.socket:
        """On a free port, if another worker has this one."""
        try:
            return self.listen(purpose)
        except ConfigError:
            return self._replace(port=0).listen(purpose)


@dataclass(frozen=True)
class Doors:
    console: Address = Address(HOST, 7420)  # noqa: RUF009
    metrics: Address | None = None
    #: Is given the operators' link, token and all, once the console listens.
    announce: Callable[[str], None] | None = None
