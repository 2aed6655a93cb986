from types import SimpleNamespace

import pytest

from headrace.config.settings import Environment, RegistrySettings
from headrace.core.errors import Unreachable
from headrace.core.jobs import JobSpec
from headrace.ops.metrics.endpoints import WorkerView
from headrace.ops.metrics.heartbeat import HeartbeatFile


def down(*_):
    raise Unreachable("down")


def test_an_outage_makes_a_worker_unready_and_only_its_silence_makes_it_dead(tmp_path):
    heartbeat = HeartbeatFile(tmp_path / "heartbeat")
    specs = heartbeat.instrument({"orders": JobSpec(lambda: SimpleNamespace(step=down))})
    cluster = SimpleNamespace(topic=down, env=Environment("test", "", RegistrySettings("")))
    view = WorkerView(None, SimpleNamespace(topic="catalog", cluster=cluster), heartbeat.path)
    assert view.liveness_problems()
    with pytest.raises(Unreachable):
        specs["orders"].start().step()
    heartbeat.write()
    assert not view.liveness_problems()
    assert view.readiness_problems() == ["orders is waiting", "Kafka does not answer, or has no catalog"]
