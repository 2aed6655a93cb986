from types import SimpleNamespace

import pytest

from headrace.errors import Unreachable
from headrace.ops.metrics.pulse import Pulse
from headrace.ops.metrics.readings import Readings
from headrace.ops.worker import Duty
from headrace.settings import Environment, RegistrySettings


def down(*_):
    raise Unreachable("down")


def test_an_outage_makes_a_worker_unready_and_only_its_silence_makes_it_dead(tmp_path):
    pulse = Pulse(tmp_path / "pulse")
    duties = pulse.felt({"orders": Duty(lambda: SimpleNamespace(step=down))})
    cluster = SimpleNamespace(topic=down, env=Environment("test", "", RegistrySettings("")))
    readings = Readings(None, SimpleNamespace(topic="catalog", cluster=cluster), pulse.file)
    assert readings.against_life()
    with pytest.raises(Unreachable):
        duties["orders"].start().step()
    pulse.beat()
    assert not readings.against_life()
    assert readings.against_readiness() == ["orders is waiting", "Kafka does not answer, or has no catalog"]
