import ssl
import time

import pytest
import trustme

from headrace.connectors import Api, ItemIterator, PageRequest
from headrace.connectors.config.urls import HttpUrl
from headrace.connectors.errors import ApiUnavailable, ForeignOrigin
from tests.connectors.loopback import Answer, by_token, ids, in_turn, rows

ONCE = {"attempts": 1}


def walk(connector):
    with ItemIterator(connector) as items:
        return ids(items)


@pytest.fixture
def proxy(serve, monkeypatch):
    server = serve(None)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, server.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("no_proxy", "")
    return server


def test_https_is_verified_and_keeps_to_the_time_limit(serve, tmp_path, monkeypatch):
    def trickle(socket):
        socket.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while socket.write(b" "):
            time.sleep(0.01)

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server = serve(by_token(rows(*range(7))), tls)
    with pytest.raises(ApiUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        walk(server.connector(retry=ONCE))
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    assert walk(server.connector(retry=ONCE)) == list(range(7))
    server.answer = lambda asked: trickle
    with pytest.raises(ApiUnavailable, match="replyTime"):
        walk(server.connector(retry=ONCE, limits={"replyTime": "200ms"}))


def test_http_goes_through_the_environments_proxy_unless_it_is_exempt(serve, proxy, monkeypatch):
    server, proxy.answer = serve(by_token(rows(1))), by_token(rows(2))
    assert walk(server.connector()) == [2]
    [asked] = proxy.asked
    assert (asked.target, asked.headers["Proxy-Authorization"]) == (
        f"{server.url}/rows",
        "Basic bWU6cEBzcw==",
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert walk(server.connector()) == [1]


def test_https_asks_the_proxy_for_a_tunnel_and_shows_it_nothing_else(serve, proxy):
    server, proxy.answer = serve(None), in_turn(Answer(status=403))
    with pytest.raises(ApiUnavailable, match="403"):
        walk(server.connector(url=server.url.replace("http", "https"), headers={"X-Key": "k"}, retry=ONCE))
    [asked] = proxy.asked
    assert (asked.method, asked.target, asked.headers["X-Key"]) == ("CONNECT", server.url[7:], None)


def test_a_kept_connection_that_the_server_has_closed_costs_no_attempt(serve):
    chunked = b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n8\r\n{"rows":\r\n4\r\n[1]}\r\n0\r\n\r\n'
    api = Api(serve(lambda asked: lambda socket: socket.write(chunked)).connector(retry=ONCE))
    for _ in range(2):
        assert [item.value for item in api.fetch(PageRequest()).items] == [b"1"]
        time.sleep(0.3)
    api.close()


@pytest.mark.parametrize(
    "link",
    ["https://a.test.b.test/", "https://a.test@b.test/", "//b.test/", "http://a.test/", "https://a.test:8/"],
)
def test_an_address_that_only_resembles_the_origin_is_foreign(link):
    home = HttpUrl("https://a.test", "/rows")
    with pytest.raises(ForeignOrigin):
        home.follow(link).within(home)


def test_an_upgrade_to_https_is_not_foreign():
    home = HttpUrl("http://a.test", "/rows")
    assert home.follow("https://A.test:443/é f#x").within(home).text == "https://a.test/%C3%A9%20f"
