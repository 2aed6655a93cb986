"""Rate limits on change events."""

import pytest

from tests.change_events import account, repeated
from tests.pipelines.gate.table_driver import TableDriver


@pytest.mark.parametrize("most", [1, 100])
def test_a_limit_makes_a_row_stale_and_never_parts_a_tombstone_from_its_delete(tmp_path, server, most):
    driver = TableDriver(tmp_path, pipeline="rateLimits: [{limit: 1, window: 1d}]").limit_through(
        server.url, "t."
    )
    table = driver.table
    events = (
        table.insert(account(1)) + table.delete(1) + table.insert(account(1)) + table.update(1, owner="B")
    )
    driver.emit(events, list(map(repeated, events))).drain(most=most)
    assert (driver.passed, driver.open, driver.stale_rows) == (events[:3], [("rate_limit", "stale")] * 2, 1)
