"""A stream that waits behind a producer's open transaction says so."""

from headrace.kafka import transactions
from tests.events import event
from tests.kafka_workspace import eventually


def test_status_names_the_transaction_until_it_ends_and_other_partitions_go_on(deployment, monkeypatch):
    monkeypatch.setattr(transactions, "seconds_until_aborted", lambda env: 1)
    deployment.stream("partitions: 2")
    with (
        deployment.running(),
        deployment.producer(**{"transactional.id": f"{deployment.env.prefix}stranger"}) as stranger,
    ):
        stranger.init_transactions()
        stranger.begin_transaction()
        stranger.produce(raw := deployment.topic("raw"), b"never committed", partition=0)
        stranger.flush()
        deployment.send([event("behind")], partition=0)
        eventually(lambda: deployment.status()["gate"] == "waiting")
        deployment.send([event("beside")], partition=1)
        eventually(lambda: deployment.accepted_ids() == ["beside"])
        [reason] = deployment.status()["waiting"]
        assert f"hides {raw}:0 from offset 0" in reason
        stranger.abort_transaction()
        eventually(lambda: (deployment.status()["accepted"], deployment.status()["gate"]) == (2, "ok"))
