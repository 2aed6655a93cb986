from concurrent.futures import Future
from types import SimpleNamespace

from confluent_kafka import KafkaError, KafkaException

from headrace import kafka
from headrace.cluster import Cluster
from headrace.scans import Partition


def test_a_question_is_asked_again_while_leaders_change_their_epochs(monkeypatch):
    """One broker never changes its leaders, so its answers are given here. `make chaos` meets real ones."""
    answers = [Future(), Future(), Future()]
    answers[0].set_exception(KafkaException(KafkaError(KafkaError.FENCED_LEADER_EPOCH)))
    answers[1].set_exception(KafkaException(KafkaError(KafkaError.UNKNOWN_LEADER_EPOCH)))
    answers[2].set_result(SimpleNamespace(offset=7))
    admin = SimpleNamespace(list_offsets=lambda request, **_: dict.fromkeys(request, answers.pop(0)))
    monkeypatch.setattr(kafka, "admin_client", lambda env, **_: admin)
    assert Cluster(None).ends([Partition("orders", 0)]) == {Partition("orders", 0): 7}
