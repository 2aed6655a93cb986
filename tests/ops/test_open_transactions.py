"""A stream that waits behind a producer's open transaction says so."""

from headrace import open_transactions
from tests.events import event
from tests.site import eventually


def test_status_names_the_transaction_until_it_ends_and_other_partitions_go_on(site, monkeypatch):
    monkeypatch.setattr(open_transactions, "patience", lambda env: 1)
    site.stream("partitions: 2")
    with site.running(), site.producer(**{"transactional.id": f"{site.env.prefix}stranger"}) as stranger:
        stranger.init_transactions()
        stranger.begin_transaction()
        stranger.produce(raw := site.topic("raw"), b"never committed", partition=0)
        stranger.flush()
        site.send([event("behind")], partition=0)
        eventually(lambda: site.status()["gate"] == "waiting")
        site.send([event("beside")], partition=1)
        eventually(lambda: site.accepted_ids() == ["beside"])
        [reason] = site.status()["waiting"]
        assert f"hides {raw}:0 from offset 0" in reason
        stranger.abort_transaction()
        eventually(lambda: (site.status()["accepted"], site.status()["gate"]) == (2, "ok"))
