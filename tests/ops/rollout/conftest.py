import pytest

from headrace.governance import canary
from tests.governance.deployment import cli


@pytest.fixture
def headrace(deployment, monkeypatch):
    monkeypatch.setattr(canary, "_ACK_MS", 3_000)
    return cli(deployment, monkeypatch)
