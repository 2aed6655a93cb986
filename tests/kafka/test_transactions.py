from unittest.mock import Mock

import pytest

from headrace.config.settings import Environment, RegistrySettings
from headrace.kafka import clients
from headrace.kafka.transactions import TransactionalProducer


@pytest.mark.parametrize(("settings", "seconds"), [({}, 30), ({"transaction.timeout.ms": 8_000}, 8)])
def test_a_commit_is_awaited_for_as_long_as_its_transaction_may_live(monkeypatch, settings, seconds):
    """`make chaos` drops real replies."""
    monkeypatch.setattr(clients, "producer", Mock())
    TransactionalProducer(
        Environment("test", "", RegistrySettings(""), producer=settings), "w", 1_000, 1_000
    ).commit()
    clients.producer().commit_transaction.assert_called_once_with(seconds)
