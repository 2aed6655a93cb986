"""From when a record is due to be sent until a consumer that reads only what is committed has it."""

import time
from contextlib import closing

import click
import numpy as np
import polars as pl
from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks.bench import Bench, Options
from benchmarks.gate.contenders import headrace
from benchmarks.gate.inputs import plan
from benchmarks.gate.orders import PARTITIONS
from benchmarks.programs import Program, running
from benchmarks.report import print_table, verdict
from headrace.kafka import clients

CONTENDERS = ("headrace",)
PER_SECOND = 2_000
#: Of each run. One worker serves all runs, after a warm-up of the same length.
RECORDS = 16_000
MOST_P99_MS = 50

_PATIENCE = 30
_FIGURES = {"p50 ms": 50, "p90 ms": 90, "p99 ms": 99, "Most ms": 100}


def run(bench: Bench, options: Options) -> bool:
    size = options.records or RECORDS
    with bench.lane() as lane:
        source, sent = plan(lane.env, size * (options.runs + 1))
        job = headrace(lane, source)
        with (
            running(job.command, lane.folder) as program,
            closing(clients.consumer(lane.env, "reader")) as consumer,
        ):
            consumer.assign([TopicPartition(next(iter(job.outputs)), n, 0) for n in range(PARTITIONS)])
            while program.resident_bytes() and not bench.cluster.committed(
                job.progress.group, job.progress.partitions
            ):
                time.sleep(0.1)
            waits = _pace(program, clients.producer(lane.env), consumer, source.topic, sent)
            while program.resident_bytes() and job.progress.counts(bench.cluster)[1] < len(sent):
                time.sleep(0.1)
        job.require_outputs(bench.cluster, "Headrace")
    runs = np.nanpercentile(waits.reshape(-1, size)[1:], list(_FIGURES.values()), axis=1)
    click.echo(f"p99 of each run: {', '.join(f'{ms:.0f} ms' for ms in runs[2])}; checked", err=True)
    medians = dict(zip(_FIGURES, np.median(runs, axis=1), strict=True))
    print_table([{"Records/s": f"{PER_SECOND:,}"} | {name: f"{ms:.0f}" for name, ms in medians.items()}])
    return verdict(f"p99 under {MOST_P99_MS} ms", f"{medians['p99 ms']:.0f}", medians["p99 ms"] < MOST_P99_MS)


def _pace(
    program: Program, producer: Producer, consumer: Consumer, raw: str, sent: pl.DataFrame
) -> np.ndarray:
    """Milliseconds, by record; NaN for one that is not accepted. A late send counts against the gate."""
    rows, waits = sent.select("value", "key", "partition").rows(), np.full(len(sent), np.nan)
    awaited = dict(sent.with_row_index().filter(fate="accepted").select("value", "index").rows())
    producer.list_topics(raw, clients.TIMEOUT)
    began, done = time.monotonic(), 0
    while awaited or done < len(rows):
        elapsed = time.monotonic() - began
        for row in rows[done : (done := min(len(rows), int(elapsed * PER_SECOND) + 1))]:
            producer.produce(raw, *row)
        producer.poll(0)
        messages = consumer.consume(1_000, 0.002)
        numbers = np.array([awaited.pop(message.value()) for message in messages], dtype=int)
        waits[numbers] = 1_000 * (time.monotonic() - began - numbers / PER_SECOND)
        if elapsed > len(rows) / PER_SECOND + _PATIENCE:
            raise program.failure(f"left {len(awaited):,} records unanswered")
    producer.flush()
    return waits
