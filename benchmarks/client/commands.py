"""Commands over many records. The CPU time is that of the whole command, from its start."""

import os
import shutil

import polars as pl
from click import ClickException

from benchmarks.bench import Lane
from benchmarks.gate.contenders import headrace
from benchmarks.gate.encoding import as_avro
from benchmarks.gate.inputs import WORKSPACE, plan, send
from benchmarks.gate.outputs import Tally, require_output
from benchmarks.programs import headrace_command, running
from benchmarks.quarantine import mended_worker, quarantine_all
from headrace.catalog.catalog import Catalog
from headrace.kafka.cluster import Cluster
from headrace.ops.status import status


def publish(lane: Lane, records: int) -> float:
    source, sent = plan(lane.env, records)
    shutil.copytree(WORKSPACE, lane.folder, dirs_exist_ok=True)
    lane.write_environment()
    _cpu_seconds(lane, "apply")
    rows = sent["order"].struct.unnest().drop("customer_email")
    rows.with_columns(pl.col("event_id").str.head(22)).write_csv(
        lane.folder / "orders.csv", float_precision=4
    )
    seconds = _cpu_seconds(lane, "publish", "orders", "orders.csv")
    _cpu_seconds(lane, "run", "--only", "gate", "--drain")
    counts = status(Catalog(Cluster(lane.env)), "orders")
    # With no address, an order cannot break the rule for one.
    accepted = source.accepted.count + (sent["order"].struct["customer_email"] == "nobody").sum()
    if (counts["received"], counts["accepted"]) != (records, accepted):
        raise ClickException(f"the gate accepted {counts['accepted']:,} published rows, not {accepted:,}")
    return 1e6 * seconds / records


def tail(lane: Lane, records: int) -> float:
    _, accepted = validated_orders(lane, records)
    seconds = _cpu_seconds(lane, "tail", "orders", "--all")
    shown = pl.read_ndjson(lane.folder / "output.log").select("event_id", "customer_email", "total_amount")
    if not shown.sort("event_id").equals(accepted.select(shown.columns).sort("event_id")):
        raise ClickException("tail did not print the orders that were accepted")
    return 1e6 * seconds / len(accepted)


def replay(lane: Lane, records: int) -> float:
    source, sent = plan(lane.env, records)
    send(lane.env, sent, source.topic)
    quarantine_all(lane, source.topic)
    with mended_worker(lane):
        seconds = _cpu_seconds(
            lane, "quarantine", "replay", "orders", "--all", "--set", "total_amount=total_amount*100"
        )
    catalog, accepted = Catalog(Cluster(lane.env)), sent.filter(fate="accepted")
    manifest = catalog.get("orders")
    repaired = accepted["order"].struct.unnest().with_columns(pl.col("total_amount") * 100)
    expected = Tally.of(accepted.select("home", "key", as_avro(repaired, manifest.schema_id), "cell"))
    require_output(catalog.cluster, "The replay", manifest.topics.validated, expected)
    return 1e6 * seconds / records


def validated_orders(lane: Lane, records: int) -> tuple[str, pl.DataFrame]:
    """Runs the gate over new orders. Gives the validated topic, and the orders in it."""
    source, sent = plan(lane.env, records)
    send(lane.env, sent, source.topic)
    validated, _ = headrace(lane, source).outputs
    _cpu_seconds(lane, "run", "--only", "gate", "--drain")
    return validated, sent.filter(fate="accepted")["order"].struct.unnest()


def _cpu_seconds(lane: Lane, *arguments: str) -> float:
    """A child's time is counted once it has ended, so that of a worker beside it is not."""
    before = os.times()
    with running(headrace_command(*arguments), lane.folder) as program:
        program.finish()
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system
