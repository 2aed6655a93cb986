"""These tests stop, move and copy a stack, so they share one of their own."""

import json
import os
import shutil
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import redis
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic

from headrace.config.settings import load_environment
from headrace.config.stack_directory import SERVICES, StackDirectory
from headrace.core.errors import Unreachable
from headrace.kafka import clients
from headrace.local.process import ServiceProcess
from headrace.local.stack import Stack

pytestmark = pytest.mark.broker


def headrace(root, *arguments):
    """Returns only once nothing holds the command's pipes."""
    command = [sys.executable, "-m", "headrace", *arguments]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=280)


def pids(root):
    return {service: int(StackDirectory(root).pid_file(service).read_text()) for service in SERVICES}


def running(root):
    return set(filter(StackDirectory(root).is_running, SERVICES))


def register(env, subject):
    body = {"schema": '"string"'}
    return httpx.post(f"{env.registry.url}/subjects/{subject}/versions", json=body, timeout=30)


def has_its_data(env):
    with clients.consumer(env, "reader") as consumer, redis.from_url(env.redis) as cache:
        consumer.assign([TopicPartition("kept", 0, 0)])
        record, key = consumer.poll(30).value(), cache.get("kept")
    return record == key == b"yes" and "kept" in httpx.get(f"{env.registry.url}/subjects").json()


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    own = Stack(tmp_path_factory.mktemp("own") / "my café, 100%")
    own.root.mkdir()
    try:
        result = headrace(own.root, "up", "--json")
        assert result.returncode == 0, result.stderr
        env = load_environment(own.root, "local")
        assert json.loads(result.stdout)["bootstrap"] == env.bootstrap
        admin, producer = clients.admin_client(env), clients.producer(env)
        admin.create_topics([NewTopic("kept", 1)])["kept"].result()
        producer.produce("kept", b"yes")
        producer.flush()
        redis.from_url(env.redis).set("kept", "yes")
        register(env, "kept").raise_for_status()
        yield own
    finally:
        own.down()


@pytest.fixture
def own(filled):
    filled.up()
    return filled


def test_up_again_changes_nothing_and_env_gives_the_addresses(own):
    before, env = pids(own.root), own.up()
    shown = json.loads(headrace(own.root, "env", "--json").stdout)
    assert (shown["bootstrap"], shown["registry"], shown["redis"]) == (
        env.bootstrap,
        env.registry.url,
        env.redis,
    )
    assert pids(own.root) == before


def test_services_listen_on_loopback_alone(own):
    sockets = [each for pid in pids(own.root).values() for each in psutil.Process(pid).net_connections()]
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"] * 4


def test_git_does_not_see_the_data(own):
    subprocess.run(["git", "init", "-q"], cwd=own.root, check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=own.root) == b""


def test_the_local_table_goes_over_the_stack(own):
    file = own.root / "headrace.toml"
    file.write_text('[env.local]\nprefix = "me."\nproducer.linger.ms = 1\n')
    env = own.up()
    file.unlink()
    assert (env.prefix, env.producer, env.bootstrap) == ("me.", {"linger.ms": 1}, own.up().bootstrap)


def test_two_workspaces_run_side_by_side_and_create_no_topic_unasked(own, env):
    admin = clients.admin_client(env, **{"allow.auto.create.topics": True})
    assert admin.list_topics("kept", timeout=30).topics["kept"].error
    assert "kept" not in admin.list_topics(timeout=30).topics
    assert has_its_data(own.up())


def test_data_and_ports_survive_down(own):
    before = own.up()
    assert [headrace(own.root, "down").returncode for _ in range(2)] == [0, 0]
    assert running(own.root) == set()
    assert headrace(own.root, "env").returncode == 3
    assert own.up() == before
    assert has_its_data(before)


def test_up_restarts_a_dead_broker_alone_and_the_registry_waits_for_it(own):
    env, before = own.up(), pids(own.root)
    own.stop("kafka", kill=True)
    assert load_environment(own.root, "local") == env
    assert register(env, "later").json()["error_code"] == 50001
    assert register(env, "kept").is_success
    assert own.up() == env
    assert {service for service, pid in pids(own.root).items() if pid != before[service]} == {"kafka"}
    assert register(env, "later").json()["version"] == 1
    assert has_its_data(env)


def test_a_port_that_was_taken_meanwhile_is_given_up(own):
    before = own.up()
    own.stop("redis")
    with socket.create_server(("127.0.0.1", urlsplit(before.redis).port)):
        with pytest.raises(Unreachable, match="in use"):
            own.start("redis")
        after = own.up()
    assert (after.redis != before.redis, after.bootstrap) == (True, before.bootstrap)
    assert has_its_data(after)


def test_a_copy_leaves_the_originals_services_alone(own, tmp_path):
    shutil.copytree(own.root, tmp_path / "copy", ignore=shutil.ignore_patterns("data"))
    with pytest.raises(Unreachable):
        load_environment(tmp_path / "copy", "local")
    Stack(tmp_path / "copy").down()
    assert running(own.root) == set(SERVICES)


def test_a_workspace_that_was_moved_while_up_comes_up_with_its_data(own, tmp_path):
    before = pids(own.root)
    moved = Stack(own.root.rename(tmp_path / "moved"))
    try:
        assert has_its_data(moved.up())
        assert not set(before.values()) & set(pids(moved.root).values())
    finally:
        moved.down()
        moved.root.rename(own.root)


def test_a_process_that_has_a_stale_pid_is_not_signalled(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        for service in SERVICES:
            file = StackDirectory(tmp_path).pid_file(service)
            file.parent.mkdir(parents=True)
            file.write_text(f"{bystander.pid}\n")
        Stack(tmp_path).down()
    assert bystander.returncode == 0


def test_a_service_that_does_not_start_shows_its_log_and_leaves_nothing_running(tmp_path):
    with pytest.raises(Unreachable, match=r"(?s)the local kafka .*output\.log.*num\.io\.threads"):
        Stack(tmp_path, broker={"num.io.threads": "many"}).up()
    assert running(tmp_path) == set()


def test_up_finishes_a_stack_that_was_left_half_started(own):
    directory = StackDirectory(own.root)
    own.stop("registry", kill=True)
    directory.write(directory.ports(), up=False)
    with pytest.raises(Unreachable):
        load_environment(own.root, "local")
    assert has_its_data(own.up())


def test_a_service_ends_when_its_directory_is_deleted(tmp_path):
    directory = StackDirectory(tmp_path)
    directory.create()
    process = ServiceProcess(directory, "redis")
    process.launch(["sleep", "60"], os.environ)
    process.wait_until(directory.pid_file("redis").read_text)
    service = psutil.Process(int(directory.pid_file("redis").read_text()))
    shutil.rmtree(tmp_path / ".headrace")
    service.wait(30)
    assert not service.is_running()


def test_down_leaves_no_trace_where_nothing_was_up(tmp_path):
    assert headrace(tmp_path, "down").returncode == 0
    assert not list(tmp_path.iterdir())
