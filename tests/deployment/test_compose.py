"""What can be told of the Compose file and the image without an engine."""

import json
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from headrace.config.settings import load_environment
from headrace.config.stack_directory import StackPorts
from headrace.local.broker import ONE_NODE
from headrace.ops.worker.context import claim_identity
from tests.containers import blueprints
from tests.kafka_workspace import REPOSITORY

DOCKERFILE = (REPOSITORY / "ops/Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    """As Compose itself reads them."""
    for program in ["docker-compose"], ["docker", "compose"]:
        if (
            shutil.which(program[0])
            and not subprocess.run([*program, "version"], capture_output=True).returncode
        ):
            command = [*program, "config", "--format", "json"]
            done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, "")
            return json.loads(done.stdout)["services"]
    pytest.skip("there is no Docker Compose; .ci/run installs one")


def test_every_service_is_checked_for_health_and_published_on_loopback_alone(services):
    lasting = {name: one for name, one in services.items() if name != "apply"}
    assert set(lasting) == {"kafka", "registry", "redis", "worker"}
    assert all(one["healthcheck"]["test"] for one in lasting.values())
    assert {port["host_ip"] for one in lasting.values() for port in one["ports"]} == {"127.0.0.1"}
    assert not any(port.get("published") for port in services["worker"]["ports"])


def test_workers_look_for_the_services_where_they_listen(services, tmp_path):
    shutil.copy(REPOSITORY / "ops/compose.toml", tmp_path / "headrace.toml")
    env = load_environment(tmp_path, services["worker"]["environment"]["HEADRACE_ENV"])
    assert f"://{env.bootstrap}," in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert env.registry.url == f"http://registry:{services['registry']['ports'][0]['target']}"
    assert env.redis == f"redis://redis:{services['redis']['ports'][0]['target']}"
    version = services["kafka"]["image"].removeprefix("apache/kafka:")
    assert f":kafka-clients:{version}\n" in (REPOSITORY / "src/headrace/local/kafka-jars.txt").read_text()


def test_replicas_have_names_and_folders_of_their_own_that_outlast_them(services, tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: services["worker"]["hostname"])
    assert [(one["type"], one["target"]) for one in services["worker"]["volumes"]] == [
        ("volume", "/workspace/.headrace")
    ]

    def scale_up():
        with ExitStack() as running:
            return [running.enter_context(claim_identity(tmp_path, "compose")) for _ in range(3)]

    seats = scale_up()
    assert len({one.name for one in seats}) == len({one.directory for one in seats}) == 3
    assert scale_up() == seats


class Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(self.server.statuses.get(self.path, 404))
        self.end_headers()


@pytest.mark.parametrize(
    ("service", "port", "path"),
    [("registry", 8081, "/subjects"), ("worker", 9464, "/readyz"), ("image", 9464, "/healthz")],
)
def test_a_health_check_passes_only_on_a_good_answer(services, service, port, path):
    own = json.loads(re.search(r"HEALTHCHECK .*\n +CMD (.*)", DOCKERFILE)[1])
    words = own if service == "image" else services[service]["healthcheck"]["test"][1:]
    with HTTPServer(("127.0.0.1", 0), Answers) as server:
        command = [word.replace(str(port), str(server.server_port)).replace("$$", "$") for word in words]
        command[0] = {"python": sys.executable}.get(command[0], command[0])
        for status in 200, 503:
            server.statuses = {path: status}
            threading.Thread(target=server.handle_request, daemon=True).start()
            assert (subprocess.run(command).returncode == 0) == (status == 200)


def test_the_image_is_not_root_and_is_given_all_that_a_wheel_needs():
    for stage in DOCKERFILE.split("\nFROM ")[2:]:
        assert re.findall(r"^USER (.*)", stage, re.MULTILINE)[-1] == "10001:10001"
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    carried = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    needed = {*carried, project["project"]["readme"], "src", "constraints.txt", "ops/compose.toml"}
    assert needed <= set(re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE))


def test_the_suite_s_containers_are_those_of_compose_with_the_suite_s_listeners(services):
    further = {"listeners": "SASL://127.0.0.1:25000", "advertised.listeners": "SASL://127.0.0.1:25000"}
    found = blueprints(StackPorts(kafka=21000, controller=0, registry=22000, redis=23000), further)
    assert {name: one.image for name, one in found.items()} == {
        name: services[name]["image"] for name in found
    }
    kafka = found["kafka"]
    assert kafka.ports == {9092: 21000, 25000: 25000}
    assert kafka.variables["KAFKA_LISTENERS"].endswith(",SASL://:25000")
    assert kafka.variables["KAFKA_ADVERTISED_LISTENERS"].endswith("//127.0.0.1:21000,SASL://127.0.0.1:25000")
    assert kafka.variables["KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS"] == ONE_NODE["group.min.session.timeout.ms"]
