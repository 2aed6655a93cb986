"""A loopback proxy in front of each broker, which can drop the reply to a commit."""

import asyncio
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from headrace.config.stack_directory import HOST

_END_TXN = struct.pack(">h", 26)
#: From this version on, EndTxn's headers and bodies end in a count of tagged fields.
_FLEXIBLE = 3
_MOST_CONNECTIONS = 400


@dataclass(eq=False)
class Trap:
    """Drops replies that say `committed`, for transactional ids that contain `name`."""

    name: str
    most: int
    #: Called on the proxy's thread, before the client can know that anything is amiss.
    then: Callable[[], None] | None = None
    dropped: int = 0


class Proxy:
    def __init__(self, routes: Mapping[int, int]) -> None:
        """`routes` gives the broker's port for each port of the proxy."""
        self.traps: list[Trap] = []
        self.clients: set[_Client] = set()
        self._routes, self._loop = routes, asyncio.new_event_loop()

    @contextmanager
    def serving(self) -> Iterator[None]:
        listen = (
            self._loop.create_server(partial(_Client, self, broker), HOST, port)
            for port, broker in self._routes.items()
        )
        servers = list(map(self._loop.run_until_complete, listen))
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        try:
            yield
        finally:
            for one in (*servers, *self.clients):
                self._loop.call_soon_threadsafe(one.close)
            self._loop.call_soon_threadsafe(self._loop.call_later, 0.05, self._loop.stop)
            thread.join()

    @contextmanager
    def trapping(self, trap: Trap) -> Iterator[Trap]:
        self.traps.append(trap)
        try:
            yield trap
        finally:
            self.traps.remove(trap)

    def swallows(self, request: bytes, reply: bytes) -> bool:
        tags = int.from_bytes(request[6:8]) >= _FLEXIBLE
        commits, error = request[-1 - tags], int.from_bytes(reply[12 + tags : 14 + tags])
        for trap in list(self.traps) if commits and not error else ():
            if trap.dropped < trap.most and trap.name.encode() in request:
                if trap.then:
                    trap.then()
                trap.dropped += 1
                return True
        return False


class _Side(asyncio.Protocol):
    """Cuts what it receives into Kafka's frames, each with its size."""

    transport: asyncio.Transport | None = None

    def __init__(self, framed: Callable[[bytes], None], lost: Callable[[], None]) -> None:
        self._framed, self._lost, self._buffer = framed, lost, bytearray()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (size := 4 + int.from_bytes(buffer[:4])):
            frame = bytes(buffer[:size])
            del buffer[:size]
            self._framed(frame)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost()

    def send(self, frame: bytes) -> None:
        if self.transport and not self.transport.is_closing():
            self.transport.write(frame)


class _Client(_Side):
    def __init__(self, proxy: Proxy, port: int) -> None:
        super().__init__(self._request, self.close)
        self._proxy, self._port, self._broker = proxy, port, _Side(self._reply, self.close)
        #: EndTxn requests that await their replies, by correlation id.
        self._endings: dict[bytes, bytes] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.pause_reading()
        self._proxy.clients.add(self)
        self._connecting = asyncio.create_task(self._connect(transport))

    def close(self) -> None:
        self._proxy.clients.discard(self)
        for transport in filter(None, (self.transport, self._broker.transport)):
            transport.close()

    async def _connect(self, client: asyncio.Transport) -> None:
        connect = asyncio.get_running_loop().create_connection
        try:
            self._broker.transport, _ = await connect(lambda: self._broker, HOST, self._port)
        except OSError:
            return self.close()
        if client.is_closing() or len(self._proxy.clients) > _MOST_CONNECTIONS:
            return self.close()
        client.resume_reading()

    def _request(self, frame: bytes) -> None:
        if frame[4:6] == _END_TXN:
            self._endings[frame[8:12]] = frame
        self._broker.send(frame)

    def _reply(self, frame: bytes) -> None:
        if (request := self._endings.pop(frame[4:8], None)) and self._proxy.swallows(request, frame):
            self.close()
        self.send(frame)
