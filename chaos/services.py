"""Three brokers, Redis and the registry, each of which can be stopped and started again."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import ConsumerGroupState, KafkaException
from confluent_kafka.admin import ClusterMetadata

from chaos.proxy import Proxy
from chaos.waiting import expect, pause
from headrace.config.settings import Environment, RegistrySettings
from headrace.config.stack_directory import HOST, StackDirectory
from headrace.kafka import clients
from headrace.kafka.admin import describe_groups
from headrace.kafka.cluster import Cluster
from headrace.local import broker
from headrace.local.downloads import java, kafka_jars, redis_server
from headrace.local.process import ServiceProcess, free_port, is_listening
from headrace.local.registry.subjects import TOPIC

BROKERS = {"kafka-1": 1, "kafka-2": 2, "kafka-3": 3}

_START_SECONDS = 120
# Brokers that live for minutes never earn back what the optimising compiler costs.
_JVM = ("-Xms128m", "-Xmx512m", "-XX:TieredStopAtLevel=1")
_REPLICATED = {
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "offsets.topic.replication.factor": "3",
    "offsets.topic.num.partitions": "3",
    "transaction.state.log.replication.factor": "3",
    "transaction.state.log.min.isr": "2",
    "transaction.state.log.num.partitions": "3",
    "min.insync.replicas": "2",
    "broker.session.timeout.ms": "4000",
    "leader.imbalance.check.interval.seconds": "15",
    "num.network.threads": "1",
    "num.io.threads": "4",
}


class _Node(NamedTuple):
    direct: int
    controller: int
    #: Workers are told of `proxy`, which leads to `proxied`.
    proxied: int
    proxy: int


class Services:
    def __init__(self, folder: Path) -> None:
        ports: list[int] = []
        for _ in range(4 * len(BROKERS) + 2):
            ports.append(free_port(besides=ports))
        self._nodes = {name: _Node(*ports[4 * id - 4 : 4 * id]) for name, id in BROKERS.items()}
        self._ports = {"redis": ports[-2], "registry": ports[-1]}
        self._ports |= {name: node.direct for name, node in self._nodes.items()}
        directory = StackDirectory(folder)
        directory.create()
        self._processes = {name: ServiceProcess(directory, name) for name in self._ports}
        self._cluster_id = broker.new_cluster_id()
        self.proxy = Proxy({node.proxy: node.proxied for node in self._nodes.values()})
        self.direct = ",".join(f"{HOST}:{node.direct}" for node in self._nodes.values())
        self.proxied = ",".join(f"{HOST}:{node.proxy}" for node in self._nodes.values())
        self.registry, self.redis = f"http://{HOST}:{ports[-1]}", f"redis://{HOST}:{ports[-2]}"
        self._env = Environment("chaos", self.direct, RegistrySettings(self.registry))
        self._admin = clients.admin_client(self._env)

    @contextmanager
    def running(self) -> Iterator[None]:
        java(), kafka_jars(), redis_server()  # Downloads, before three threads ask for them.
        with ExitStack() as stack:
            for process in self._processes.values():
                stack.callback(process.stop, kill=True)
            stack.enter_context(self.proxy.serving())
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._launch, (*BROKERS, "redis")))
            expect("three brokers", _START_SECONDS, lambda: self.live_brokers() == set(BROKERS.values()), 0.5)
            # The registry would make its topic with one replica.
            Cluster(self._env).ensure([(TOPIC, 1, {"retention.ms": "-1"})])
            self.start("registry")
            yield

    def start(self, name: str) -> None:
        """Returns once it listens and, for a broker, is in sync again."""
        pause(0)
        self._launch(name)
        process = self._processes[name]
        expect(name, _START_SECONDS, lambda: not process.running or is_listening(self._ports[name]), 0.2)
        if not process.running:
            raise process.failure("stopped while starting")
        if name in BROKERS:
            expect(f"{name} to be in sync", _START_SECONDS, self._in_sync, 0.5)

    def stop(self, name: str, *, kill: bool) -> None:
        self._processes[name].stop(kill=kill)

    def live_brokers(self) -> set[int]:
        """Empty if the cluster does not say."""
        return set(self._metadata().brokers)

    def led_by(self, name: str) -> int:
        topics = self._metadata().topics.values()
        return sum(one.leader == BROKERS[name] for topic in topics for one in topic.partitions.values())

    def members(self, group: str) -> dict[str, list[int]] | None:
        """Each member's slots. None during a rebalance, or if the cluster does not say."""
        try:
            found = describe_groups(self._admin, [group], 2)[group].result()
        except KafkaException:
            self._admin = clients.admin_client(self._env)
            return None
        if found.state not in (ConsumerGroupState.STABLE, ConsumerGroupState.EMPTY):
            return None
        return {
            one.group_instance_id: [p.partition for p in one.assignment.topic_partitions]
            for one in found.members
        }

    def _metadata(self) -> ClusterMetadata:
        with suppress(KafkaException):
            return self._admin.list_topics(timeout=2)
        return ClusterMetadata()

    def _in_sync(self) -> bool:
        topics = self._metadata().topics.values()
        return bool(topics) and all(
            len(one.isrs) == len(BROKERS) for topic in topics for one in topic.partitions.values()
        )

    def _launch(self, name: str) -> None:
        process, port = self._processes[name], str(self._ports[name])
        if name == "redis":  # It writes before it answers, so a kill loses no count.
            options = ["--port", port, "--appendonly", "yes", "--appendfsync", "no", "--save", ""]
            process.launch([redis_server(), "--bind", HOST, *options], {**os.environ, "LC_ALL": "C"})
        elif name == "registry":
            process.launch([sys.executable, "-m", "headrace.local.registry", self.direct, port], variables())
        else:
            broker.launch_node(process, self._properties(name), self._cluster_id, _JVM)

    def _properties(self, name: str) -> dict[str, str]:
        node = self._nodes[name]
        inner = f"PLAINTEXT://{HOST}:{node.direct},CONTROLLER://{HOST}:{node.controller}"
        voters = (f"{id}@{HOST}:{self._nodes[one].controller}" for one, id in BROKERS.items())
        return {
            **_REPLICATED,
            "node.id": str(BROKERS[name]),
            "listeners": f"{inner},PROXIED://{HOST}:{node.proxied}",
            "advertised.listeners": f"{inner},PROXIED://{HOST}:{node.proxy}",
            "controller.quorum.voters": ",".join(voters),
        }


def variables() -> dict[str, str]:
    """For a Python child: our import path, and nothing that could point it at another host."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HEADRACE_")}
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {
        **kept,
        "PYTHONPATH": path,
        "HEADRACE_ENV": "chaos",
        "no_proxy": "*",
        "NO_PROXY": "*",
    }


def crash_report(printed: str) -> str:
    """The stacks that a process printed as a signal ended it."""
    _, fatal, stacks = printed.rpartition("Fatal Python error")
    if not fatal:
        return f"no stacks, as after a crash on a thread of librdkafka; see its core file. {printed[-500:]}"
    return fatal + stacks.partition("Extension modules")[0]
