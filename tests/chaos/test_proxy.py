import socket
import struct

from chaos.proxy import Proxy, Trap
from headrace.config.stack_directory import HOST
from headrace.local.process import free_port


def framed(body):
    return struct.pack(">i", len(body)) + body


def end_transaction(name, commits):
    header = struct.pack(">hhih", 26, 1, 9, 0)
    return framed(header + struct.pack(">h", len(name)) + name + struct.pack(">qh?", 1, 0, commits))


def test_the_proxy_drops_only_a_reply_that_says_the_named_producer_has_committed():
    with socket.create_server((HOST, 0)) as broker:
        proxy = Proxy({(port := free_port()): broker.getsockname()[1]})

        def is_answered(name, commits=True, error=0):
            request, reply = end_transaction(name, commits), framed(struct.pack(">iih", 9, 0, error))
            with socket.create_connection((HOST, port), 30) as client, broker.accept()[0] as served:
                client.sendall(request)
                assert served.recv(100) == request
                served.sendall(reply)
                return client.recv(100) == reply

        with proxy.serving(), proxy.trapping(Trap("orders.w1", most=1)) as trap:
            assert is_answered(b"orders.w2")
            assert is_answered(b"orders.w1", commits=False)
            assert is_answered(b"orders.w1", error=51)
            assert not is_answered(b"orders.w1")
            assert is_answered(b"orders.w1")
        assert trap.dropped == 1
