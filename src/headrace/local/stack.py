"""A workspace's Kafka, Redis and schema registry, started and stopped together."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import redis
from filelock import FileLock
from msgspec.structs import asdict

from headrace.config.environment_file import LOCAL, read_environment
from headrace.config.settings import Environment, load_environment, local_environment
from headrace.config.stack_directory import HOST, SERVICES, StackDirectory, StackPorts
from headrace.core.errors import ConfigError, Unreachable
from headrace.local import broker
from headrace.local.downloads import redis_server
from headrace.local.process import ServiceProcess, free_port, is_free, is_listening

_SERVICE_OF_PORT = {"kafka": "kafka", "controller": "kafka", "registry": "registry", "redis": "redis"}


class RegistryLogin(NamedTuple):
    """A further port of the registry, which asks for basic authentication."""

    port: int
    username: str
    password: str


class Stack:
    """Every method is safe to repeat, and to call from several processes at once.

    `broker` holds further properties of the broker. Listeners in it are added to the stack's own.
    """

    def __init__(
        self, root: Path, *, broker: Mapping[str, str] = {}, registry_login: RegistryLogin | None = None
    ) -> None:
        self.root = root
        self._broker, self._registry_login = broker, registry_login
        self._directory = StackDirectory(root)
        self._processes = {service: ServiceProcess(self._directory, service) for service in SERVICES}

    def up(self) -> Environment:
        """Starts what is not running, and returns once all of it answers."""
        read_environment(self.root, LOCAL)  # a fault in headrace.toml shows before the wait, not after
        with self._locked():
            ports = self._claim_ports()
            with self._undone_on_failure():
                self._start(ports, "redis", "kafka")
                self._start(ports, "registry")
            self._directory.write(ports, up=True)
            return load_environment(self.root, LOCAL)

    def down(self) -> None:
        """Stops every service, and keeps the data."""
        if self._directory.path.is_dir():
            with self._locked():
                self._stop_all()

    def start(self, service: str) -> None:
        """Starts one service again, on the port that it had."""
        with self._locked():
            ports = self._directory.ports()
            if ports is None:
                raise Unreachable(f"the local stack of {self.root} has not been up; run `headrace up`")
            own = [(name, port) for name, port in asdict(ports).items() if _SERVICE_OF_PORT[name] == service]
            if not all(self._can_use(name, port) for name, port in own):
                raise Unreachable(f"the port of the local {service} is in use; run `headrace up` for another")
            self._start(ports, service)

    def stop(self, service: str, *, kill: bool = False) -> None:
        with self._locked():
            self._processes[service].stop(kill=kill)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._directory.create()
            with FileLock(self._directory.path / "lock"):
                yield
        except OSError as error:
            raise ConfigError(f"the local stack cannot use {error.filename}: {error.strerror}") from None

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        stopped = [process for process in self._processes.values() if not process.running]
        try:
            yield
        except BaseException:
            for process in stopped:
                process.stop(kill=True)
            raise

    def _claim_ports(self) -> StackPorts:
        """Keeps each former port that is still ours or free."""
        former = self._directory.ports()
        kept = asdict(former) if former else {}
        kept = {name: port for name, port in kept.items() if self._can_use(name, port)}
        if former and len(kept) == len(_SERVICE_OF_PORT) and self._directory.is_up():
            return former
        self._stop_all()  # whatever still runs is half started, half stopped, or has a stale path or address
        for name in _SERVICE_OF_PORT:
            kept[name] = kept.get(name) or free_port(besides=kept.values())
        ports = StackPorts(**kept)
        self._directory.write(ports, up=False)
        return ports

    def _can_use(self, name: str, port: int) -> bool:
        return self._processes[_SERVICE_OF_PORT[name]].running or is_free(port)

    def _stop_all(self) -> None:
        if ports := self._directory.ports():
            self._directory.write(ports, up=False)
        for service in reversed(SERVICES):
            self._processes[service].stop()

    def _start(self, ports: StackPorts, *services: str) -> None:
        for service in services:
            if not self._processes[service].running:
                self._launch(service, ports)
        for service in services:
            self._processes[service].wait_until(partial(READY[service], ports))

    def _launch(self, service: str, ports: StackPorts) -> None:
        process = self._processes[service]
        if service == "kafka":
            broker.launch(process, ports, self._broker)
        elif service == "redis":
            options = ["--bind", HOST, "--port", str(ports.redis), "--appendonly", "yes", "--save", ""]
            process.launch([redis_server(), *options], {**os.environ, "LC_ALL": "C"})
        else:
            command = [sys.executable, "-m", "headrace.local.registry", local_environment(ports).bootstrap]
            variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            if login := self._registry_login:
                variables["HEADRACE_REGISTRY_LOGIN"] = f"{login.port}:{login.username}:{login.password}"
            process.launch([*command, str(ports.registry)], variables)


def _redis_is_ready(ports: StackPorts) -> bool:
    try:
        with redis.Redis(HOST, ports.redis, socket_timeout=1) as client:
            return is_listening(ports.redis) and bool(client.ping())
    except redis.RedisError:
        return False


READY: Mapping[str, Callable[[StackPorts], bool]] = {
    "kafka": broker.is_ready,
    "redis": _redis_is_ready,
    "registry": lambda ports: is_listening(ports.registry),
}
