"""How the registry's failures are classified, against a loopback server with scripted responses."""

import json
import socket
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headrace.config.settings import RegistrySettings
from headrace.core.errors import Blocked, ConfigError, Unreachable
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.registry import Registry
from tests.schemas.wire import parse, record

SCHEMA = parse(record(n="int"))
FOUND, MISSING = (200, {"schema": SCHEMA.text}), (404, {"error_code": 40403, "message": "Schema not found"})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        status, body = self.server.answer(self.path)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def registry_at(port, **options):
    return Registry(RegistrySettings(f"http://gate:s3cret@127.0.0.1:{port}", options))


@pytest.mark.parametrize(
    "answer",
    [
        *[
            (status, {"error_code": status, "message": "s3cret"})
            for status in (401, 403, 404, 422, 429, 500, 503)
        ],
        (500, MISSING[1]),
        (404, b"<html>s3cret</html>"),
        (200, b"<html>Sign in</html>"),
        (200, {}),
    ],
    ids=str,
)
def test_any_other_answer_is_an_outage_that_shows_no_secret_and_is_not_remembered(server, answer):
    registry, server.answer = registry_at(server.server_port), lambda path: answer
    with pytest.raises(Unreachable, match=f"127.0.0.1:{server.server_port}") as outage:
        registry.schema(1)
    assert "s3cret" not in str(outage.value)

    server.answer = lambda path: FOUND
    assert registry.schema(1) == SCHEMA


def test_a_login_that_may_only_read_is_told_which_subject_it_must_write(server):
    registry, server.answer = registry_at(server.server_port), lambda path: (403, {"error_code": 40301})
    for write in (registry.accept_any, lambda subject: registry.register(subject, SCHEMA)):
        with pytest.raises(Blocked, match=r"right to write to the subject t\.masked-key"):
            write("t.masked-key")


@pytest.mark.parametrize("listening", [False, True], ids=["dead", "silent"])
def test_a_dead_or_silent_registry_is_an_outage_for_every_method(listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen(64)
        registry = registry_at(port.getsockname()[1], timeout=0.05, **{"max.retries": 0})
        calls = [
            (registry.schema, 1),
            (registry.schema, uuid.UUID(int=1)),
            (registry.latest, "s"),
            (registry.adopt, "s", 1),
        ]
        calls += [(method, "s", SCHEMA) for method in (registry.find, registry.compatible, registry.register)]
        for method, *arguments in calls:
            with pytest.raises(Unreachable):
                method(*arguments)


def test_a_missing_id_is_remembered_briefly_and_a_found_one_for_good(server):
    registry, server.answer = registry_at(server.server_port), lambda path: MISSING
    for _ in range(2):
        with pytest.raises(UnknownSchema):
            registry.schema(1)
    assert server.asked == 1

    server.answer = lambda path: FOUND
    assert (registry.schema(1, time.monotonic()), registry.schema(1), server.asked) == (SCHEMA, SCHEMA, 2)


@pytest.mark.parametrize("body", [{"schema": "message A {", "schemaType": "PROTOBUF"}, {"schema": "{"}])
def test_a_schema_that_is_not_valid_is_bad_data(server, body):
    server.answer = lambda path: (200, body)
    with pytest.raises(UnknownSchema):
        registry_at(server.server_port).schema(1)


def test_a_guid_is_bad_data_only_if_a_registry_without_guids_is_otherwise_well(server):
    registry, server.answer = registry_at(server.server_port), lambda path: (404, b"")
    with pytest.raises(Unreachable):
        registry.schema(uuid.UUID(int=1))

    server.answer = lambda path: (200, []) if path.startswith("/subjects") else (404, b"")
    with pytest.raises(UnknownSchema):
        registry.schema(uuid.UUID(int=1))


@pytest.mark.parametrize(
    ("url", "options"), [("gate:s3cret@127.0.0.1", {}), ("http://127.0.0.1", {"pasword": "s3cret"})]
)
def test_wrong_settings_are_a_configuration_error_that_shows_no_secret(url, options):
    with pytest.raises(ConfigError) as error:
        Registry(RegistrySettings(url, options))
    assert "s3cret" not in str(error.value)
