from types import SimpleNamespace

import pytest

from headrace.config.settings import Environment, RegistrySettings
from headrace.core.errors import Unreachable
from headrace.core.jobs import JobSpec
from headrace.ops.metrics.endpoints import WorkerView
from headrace.ops.worker.web import HeartbeatWriter


def down(*_):
    raise Unreachable("down")


def test_an_outage_makes_a_worker_unready_and_only_its_silence_makes_it_dead(tmp_path):
    pulse = HeartbeatWriter(tmp_path / "pulse")
    specs = pulse.felt({"orders": JobSpec(lambda: SimpleNamespace(step=down))})
    cluster = SimpleNamespace(topic=down, env=Environment("test", "", RegistrySettings("")))
    readings = WorkerView(None, SimpleNamespace(topic="catalog", cluster=cluster), pulse.file)
    assert readings.against_life()
    with pytest.raises(Unreachable):
        specs["orders"].start().step()
    pulse.beat()
    assert not readings.against_life()
    assert readings.against_readiness() == ["orders is waiting", "Kafka does not answer, or has no catalog"]
