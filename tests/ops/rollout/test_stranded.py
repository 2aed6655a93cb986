"""What the end of a rollout replays on a table. With no broker."""

from functools import partial
from types import SimpleNamespace

from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.ops.rollout import _LoserRejections
from headrace.pipelines.gate.canary import candidate_of
from headrace.pipelines.gate.stages.route import change_homes
from tests.change_events import UNAVAILABLE, account
from tests.pipelines.gate.table_driver import BAD, TableDriver


def test_an_update_that_waits_behind_the_losers_rejection_is_replayed_with_it(tmp_path):
    driver = TableDriver(tmp_path)
    strict, running, table = driver.gate, driver.mend().gate, driver.table
    canary = candidate_of(running.stream, strict.stream, "p", "canary", lambda _: strict).run_stages
    driver.gate = SimpleNamespace(manifest=running.manifest, process=partial(running.process, canary=canary))
    driver.emit(table.insert(account(1, BAD), account(2, notes="too long for either version")))
    driver.emit(*(table.update(id, balance=1, notes=UNAVAILABLE) for id in (1, 2))).drain()
    records = [
        QuarantinedRecord.read(one.partition, 0, one.key, one.value, one.headers) for one in driver.quarantine
    ]
    for record in records:
        record.cell = 1
    (decoder,) = running.decoders
    quarantine = SimpleNamespace(
        name="t",
        stream=running.stream,
        current=running.stream,
        manifest=running.manifest,
        cluster=SimpleNamespace(env=SimpleNamespace(registry=None)),
        open_set=dict,
        spans=dict,
        read=lambda *_: [records],
        load_referenced=len,
        decode=lambda own: decoder.decode([one.value for one in own], [one.headers for one in own]),
        homes=partial(change_homes, decoder),
    )
    rollout = SimpleNamespace(step=SimpleNamespace(marks={}), concluded=driver.now)
    (found,) = _LoserRejections(quarantine, "candidate:p", rollout, [running.stream]).selected()
    assert (len(records), len({one.key for one in found})) == (4, 1)
    assert [one.violations[0].rule for one in found] == ["minimum", "placeholder"]
