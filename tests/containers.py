"""The suite's stack on testcontainers, with the images and settings of docker-compose.yml."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
from ruamel.yaml import YAML

from headrace.config.settings import local_environment
from headrace.config.stack_directory import HOST, StackPorts
from headrace.local import broker
from headrace.local.process import free_port
from headrace.local.stack import READY
from tests.kafka_workspace import REPOSITORY, eventually

_KEY_STORE = "listener.name.tls.ssl.keystore.location"
_COMPOSE_DECIDES = ("log.dirs", "inter.broker.listener.name", "listener.security.protocol.map")


class Blueprint(NamedTuple):
    image: str
    command: list[str] | None
    variables: dict[str, str]
    #: From the container's port to the host's.
    ports: dict[int, int]
    #: From a path in the container to one on the host.
    files: dict[str, str]


def blueprints(ports, further):
    """In the order of starting. `further` holds properties of the broker, as the local stack takes them."""
    services = YAML(typ="safe").load(REPOSITORY / "docker-compose.yml")["services"]

    def blueprint(name, inside):
        service = services[name]
        variables = {key: str(value) for key, value in service.get("environment", {}).items()}
        return Blueprint(
            service["image"], service.get("command"), variables, {inside: getattr(ports, name)}, {}
        )

    found = {
        name: blueprint(name, port) for name, port in {"redis": 6379, "kafka": 9092, "registry": 8081}.items()
    }
    _add_properties(found["kafka"], ports.kafka, further)
    return found


def _add_properties(kafka, port, further):
    advertised = kafka.variables["KAFKA_ADVERTISED_LISTENERS"]
    kafka.variables["KAFKA_ADVERTISED_LISTENERS"] = advertised.replace("${KAFKA_PORT:-9092}", str(port))
    quick = {name: value for name, value in broker.ONE_NODE.items() if name not in _COMPOSE_DECIDES}
    for name, value in {**quick, **further}.items():
        variable = "KAFKA_" + name.upper().replace(".", "_")
        if name == "listeners":
            numbers = [int(one.rpartition(":")[2]) for one in value.split(",")]
            kafka.ports.update(zip(numbers, numbers, strict=True))
            value = value.replace(HOST, "")
        if name == _KEY_STORE:
            kafka.files["/tmp/broker.pem"], value = value, "/tmp/broker.pem"
        kafka.variables[variable] = f"{kafka.variables[variable]},{value}" if name in broker.LISTS else value


class ContainerStack:
    """Host ports are chosen here, on loopback: Docker would give a container others at each start."""

    def __init__(self, *, broker, taken=()):
        chosen = []
        for _ in StackPorts.__struct_fields__:
            chosen.append(free_port(besides=[*taken, *chosen]))
        self._ports = StackPorts(*chosen)
        self._blueprints = blueprints(self._ports, broker)
        self._containers, self._made = {}, ExitStack()
        self.env = local_environment(self._ports)

    def up(self):
        from testcontainers.core.config import testcontainers_config
        from testcontainers.core.network import Network

        testcontainers_config.ryuk_disabled = True  # It would listen on every interface. `down` cleans up.
        network = self._made.enter_context(Network())
        for service, blueprint in self._blueprints.items():
            container = self._made.enter_context(_container(service, blueprint, network))
            self._containers[service] = container.get_wrapped_container()
            self._wait_for(service)

    def down(self):
        """Removes the containers with their data."""
        self._made.close()

    def start(self, service):
        self._containers[service].start()
        self._wait_for(service)

    def stop(self, service, *, kill=False):
        container = self._containers[service]
        container.reload()
        if container.status == "running":
            container.kill() if kill else container.stop(timeout=60)
            container.wait()

    def _wait_for(self, service):
        container = self._containers[service]

        def answers():
            container.reload()
            assert container.status != "exited", container.logs(tail=40).decode(errors="replace")
            return self._registry_answers() if service == "registry" else READY[service](self._ports)

        eventually(answers, 180)

    def _registry_answers(self):
        """Docker accepts a connection before the service does."""
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.env.registry.url}/subjects", trust_env=False).is_success


def _container(service, blueprint, network):
    from testcontainers.core.container import DockerContainer

    container = DockerContainer(
        blueprint.image,
        command=blueprint.command,
        env=blueprint.variables,
        network=network,
        network_aliases=[service],
        hostname=service,
    )
    # `with_bind_ports` takes no address, and Docker's client gets this mapping as it is.
    container.ports = {f"{inside}/tcp": (HOST, outside) for inside, outside in blueprint.ports.items()}
    for inside, outside in blueprint.files.items():
        container.with_copy_into_container(Path(outside).read_bytes(), inside)
    return container
