"""A consumer's limits follow the size of its records."""

from contextlib import closing

import pytest

from headrace.config.settings import Environment, RegistrySettings
from headrace.kafka.fetch_limits import FetchLimits
from headrace.kafka.scanner import Scanner

MIB = 2**20
ENV = Environment("test", "", RegistrySettings(""))
LZ4_MOST_RATIO = 255


def after(records, size, brokers=1):
    prefetch = FetchLimits(32 * MIB)
    prefetch.brokers = brokers
    prefetch.applied_to(ENV)
    prefetch.observe(records, records * size)
    return prefetch


def test_a_first_fetch_cannot_decompress_to_more_than_the_queue():
    assert FetchLimits(32 * MIB).applied_to(ENV).consumer["fetch.max.bytes"] * LZ4_MOST_RATIO < 32 * MIB


def test_small_records_earn_larger_fetches_once_a_queue_of_them_is_read():
    assert not after(10, 100).outdated
    prefetch = after(1_000, 100)
    assert prefetch.outdated
    assert prefetch.applied_to(ENV).consumer["fetch.max.bytes"] == MIB // 2
    assert not prefetch.outdated


def test_large_records_after_small_ones_bring_the_limits_down_at_once():
    prefetch = after(100_000, 100)
    prefetch.applied_to(ENV)
    prefetch.observe(1_000, 1_000 * 100_000)
    assert prefetch.outdated
    assert prefetch.applied_to(ENV).consumer["queued.min.messages"] * 100_000 < 32 * MIB


def test_brokers_share_the_fetch_size():
    one, six = (
        after(1_000, 5_000, brokers).applied_to(ENV).consumer["fetch.max.bytes"] for brokers in (1, 6)
    )
    assert six == one // 6


@pytest.mark.parametrize("table", ["consumer", "kafka"])
def test_a_limit_that_the_user_set_stays(table):
    env = Environment("test", "", RegistrySettings(""), **{table: {"fetch.max.bytes": 5 * MIB}})
    assert FetchLimits(MIB).applied_to(env).consumer["fetch.max.bytes"] == 5 * MIB


def test_a_scan_that_changes_its_consumer_reads_each_record_once(deployment):
    topic = deployment.cluster.topic(deployment.create_topic("sizes", 3))
    with deployment.producer(**{"batch.num.messages": 20}) as producer:
        for number in range(1_800):
            producer.produce(topic.name, bytes(20_000 if 900 <= number < 1_200 else 10), partition=number % 3)
    spans = dict(zip(topic.partitions, (range(5, 10), range(600), range(100, 550)), strict=True))
    with closing(Scanner(deployment.env, 200_000)) as scanner:
        first = scanner._consumer
        read = [(message.partition(), message.offset()) for message in scanner.read(spans)]
        assert scanner._consumer is not first
    assert sorted(read, key=lambda one: one[0]) == [
        (p.number, at) for p, span in spans.items() for at in span
    ]
