"""The breaches that come before a retention deletes records."""

from headrace.client.brake import pause, resume
from headrace.client.retention import expire
from headrace.clock import now_ms
from headrace.ops.metrics.definitions import METRICS
from tests.events import event, write_stream
from tests.ops.monitor.test_on_kafka import watch_of

DAY = 86_400_000
KEPT = "slaProperties: [{property: retention, value: 10, unit: d}]"


def after(site, days, rule):
    """The result of a monitor that starts so many days from now."""
    results = watch_of(site, lambda: now_ms() + int(days * DAY)).round().health.results
    return next((one for one in results if one.rule == rule), None)


def test_unread_records_of_a_paused_stream_breach_at_half_of_the_retention(site):
    site.stream(more=KEPT)
    pause(site.catalog, "events", "an incident")
    site.send([event(n) for n in range(5)], partition=2)
    assert after(site, 4.9, "unreadExpiry").verdict == "met"
    result = after(site, 6, "unreadExpiry")
    assert (result.verdict, result.value, result.partitions) == ("breached", 5, (2,))
    assert "of 10d can delete the oldest in 4d. Run `headrace resume events`" in result.summary
    (metric,) = (one for one in METRICS if one.name == "headrace_objective_breached")
    assert ("unreadExpiry", "unreadExpiry", True) in metric.read(site.status())

    resume(site.catalog, "events", "mended")
    site.drain()
    site.books()
    (alert,) = watch_of(site, lambda: now_ms() + 6 * DAY).round().alerts
    assert (alert.event, alert.breach.result.rule) == ("end", "unreadExpiry")


def test_an_existing_topic_breaches_by_its_own_retention_and_stays_so_once_records_are_gone(site):
    raw = site.create_topic("theirs", 4, {"retention.ms": str(2 * DAY)})
    site.stream(f"topics: {{raw: {raw}}}")
    site.send([event(0)], partition=0)
    site.drain()
    site.books()
    site.send([event(1)], partition=0)
    site.send([event(2)], partition=0, timestamp=1)  # Kafka keeps it as long as the one before.
    assert after(site, 0, "unreadExpiry").verdict == "met"
    assert "in 12h. Get the gate running" in after(site, 1.5, "unreadExpiry").summary
    site.cluster.trim({site.cluster.topic(raw).partitions[0]: 3})
    result = after(site, 0, "unreadExpiry")
    assert (result.verdict, result.value) == ("breached", 2)
    assert "headrace seek events past-gap" in result.summary


def test_a_backlog_breaches_at_half_of_retention_bytes(site):
    raw = site.create_topic("theirs", 4, {"retention.ms": "-1", "retention.bytes": "100000"})
    site.stream(f"topics: {{raw: {raw}}}")
    verdicts = []
    for _ in range(2):
        site.send([event(n, note="x" * 1_000) for n in range(40)], partition=1)
        verdicts.append(after(site, 1_000, "unreadExpiry").verdict)
    assert verdicts == ["met", "breached"]


def test_another_stream_s_validated_topic_breaches_by_that_stream_s_retention(site):
    site.stream(name="first", more=KEPT)
    validated = site.topic("validated", "first")
    site.send([event(1)], "first")
    site.drain()
    site.books("first")
    write_stream(site.root, pipeline=f"topics: {{raw: {validated}}}")
    site.apply()
    expire(site.catalog, validated, 10 * DAY, now_ms() + DAY)
    assert after(site, 5, "unreadExpiry").verdict == "met"
    assert "the retention of first can delete the oldest in 4d" in after(site, 7, "unreadExpiry").summary


def test_open_quarantine_records_breach_at_half_of_the_retention(site):
    site.stream()
    site.send([event(1, -1)])
    site.drain()
    site.books()
    assert after(site, 6, "quarantineExpiry") is None
    site.stream(more=KEPT)
    assert after(site, 4.9, "quarantineExpiry").verdict == "met"
    result = after(site, 6, "quarantineExpiry")
    assert result.verdict == "breached" and "in 4d. See `headrace quarantine list events`" in result.summary
    assert site.status()["health"] == "degraded"
