"""Showing and repairing change events in every converter's format, with no broker."""

from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest

from headrace.contracts.display import RecordDisplay
from headrace.ops.change_events import shown_events
from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.ops.quarantine.repair import Assignments
from headrace.ops.quarantine.rewriter import RecordRewriter
from tests.change_events import ACCOUNTS, UNAVAILABLE, ChangeTable, account, column, flattened
from tests.connect_converters import AVRO, CONVERTERS
from tests.schemas.debezium.tables import TableStream

pytestmark = pytest.mark.slow


def history(is_flat, **columns):
    table = ChangeTable()
    events = [*table.insert(account(1, **columns)), *table.update(1, notes=UNAVAILABLE), *table.delete(1)]
    return flattened(events, deletes="rewrite-with-tombstone", fields=("op",)) if is_flat else events


@pytest.mark.parametrize("is_flat", [False, True], ids=["envelope", "flat"])
@pytest.mark.parametrize("converter", CONVERTERS, ids=str)
def test_a_repaired_event_is_the_one_that_the_connector_would_have_sent(tmp_path, converter, is_flat):
    bad = history(is_flat, balance="-2500.25", notes="much too long")
    own = TableStream(tmp_path, converter, schema=bad[0].value.schema)
    display = RecordDisplay(own.stream)

    def repaired(*sets):
        records = [QuarantinedRecord(0, 0, 0, *one, {}, True) for one in own.records(bad)]
        decoded, selector = own.judge(bad).decoded, SimpleNamespace(types=own.stream.types, display=display)
        return records, RecordRewriter(own).rewrite(
            records, decoded, Assignments(sets, selector).changes(records, decoded)
        )

    shown = shown_events(display, own.stream, own.judge(bad).decoded)
    assert [one["kind"] for one in shown.values()] == ["create", "update", "delete", "tombstone"]
    assert [shown[1]["value"][name] for name in ("balance", "email")] == ["-2500.25", "***"]
    assert shown[2] == {"kind": "delete", "value": {"id": 1}}

    records, failed = repaired(
        "balance=ABS(balance)", "notes=SUBSTRING(notes, 1, 4)", "opened=opened + INTERVAL '1' DAY"
    )
    good = history(is_flat, balance=Decimal("2500.25"), notes="much", opened=datetime(2026, 1, 3, tzinfo=UTC))
    assert not failed
    for record, event, (key, value, headers) in zip(records, good, own.records(good), strict=True):
        assert (record.key, record.headers) == (key, headers)
        # Protobuf may write a field that has its default, or leave it out.
        read = (converter.decode(event.value.schema, one) for one in (record.value, value))
        assert record.value == value or (converter.name == "protobuf" and next(read) == next(read))

    assert repaired("owner=notes")[1] == {1: "owner is made from a column that the event leaves out"}
    assert list(repaired("id=2")[1]) == list(repaired("balance=0.001")[1]) == [0, 1]


def test_a_retyped_column_that_no_rule_reads_is_not_read_as_null(tmp_path):
    own = TableStream(tmp_path, AVRO, ChangeTable([*ACCOUNTS, column("tier", "int32")]))
    events = ChangeTable([*ACCOUNTS, column("tier", "string")]).insert(account(1, tier="gold"))
    selector = SimpleNamespace(types=own.stream.types, display=RecordDisplay(own.stream))
    records = [QuarantinedRecord(0, 0, 0, *one, {}, True) for one in own.records(events)]
    (refused,) = Assignments(["tier=tier + 1"], selector).changes(records, own.judge(events).decoded)
    assert str(refused) == "tier does not fit its type, so SQL cannot read it"
