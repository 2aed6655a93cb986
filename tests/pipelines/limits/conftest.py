"""Redis servers that a test may break, apart from the shared stack's."""

import os
import subprocess
import uuid
from contextlib import suppress

import pytest
import redis

from headrace.local.ports import free_port
from headrace.local.programs import redis_server
from tests.desk import Desk
from tests.site import eventually


class Server:
    password = "s3cret-word"

    def __init__(self, folder, *options):
        self.port, self._folder, self._options = free_port(), folder, options
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, retry=None)
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--requirepass", self.password]
        command = [redis_server(), *map(str, [*options, *self._options])]
        variables = {**os.environ, "LC_ALL": "C"}
        self.process = subprocess.Popen(command, cwd=self._folder, env=variables, stdout=subprocess.DEVNULL)
        eventually(self._answers, 20)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


@pytest.fixture
def servers(tmp_path_factory):
    started = []

    def start(*options):
        started.append(Server(tmp_path_factory.mktemp("redis"), *options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def server(servers):
    return servers()


@pytest.fixture
def limited(tmp_path, server):
    """Makes a desk with these limits."""

    def make(*limits, url=server.url, pipeline="", **contract):
        desk = Desk(tmp_path, f"rateLimits: [{', '.join(limits)}]\n{pipeline}", **contract)
        desk.prefix = f"t{uuid.uuid4().hex[:8]}."
        return desk.limit_through(url, desk.prefix)

    return make
