"""The breaches that come before a retention deletes records."""

from headrace.catalog.pause import pause_stream, resume_stream
from headrace.catalog.retention import delete_expired
from headrace.core.clock import now_ms
from headrace.ops.metrics.definitions import METRICS
from tests.events import event, write_stream
from tests.ops.monitor.test_on_kafka import monitor_of

DAY = 86_400_000
KEPT = "slaProperties: [{property: retention, value: 10, unit: d}]"


def after(deployment, days, rule):
    """The result of a monitor that starts so many days from now."""
    results = monitor_of(deployment, lambda: now_ms() + int(days * DAY)).run_round().health.results
    return next((one for one in results if one.rule == rule), None)


def test_unread_records_of_a_paused_stream_breach_at_half_of_the_retention(deployment):
    deployment.stream(more=KEPT)
    pause_stream(deployment.catalog, "events", "an incident")
    deployment.send([event(n) for n in range(5)], partition=2)
    assert after(deployment, 4.9, "unreadExpiry").verdict == "met"
    result = after(deployment, 6, "unreadExpiry")
    assert (result.verdict, result.value, result.partitions) == ("breached", 5, (2,))
    assert "of 10d can delete the oldest in 4d. Run `headrace resume events`" in result.summary
    (metric,) = (one for one in METRICS if one.name == "headrace_objective_breached")
    assert ("unreadExpiry", "unreadExpiry", True) in metric.read(deployment.status())

    resume_stream(deployment.catalog, "events", "mended")
    deployment.drain()
    deployment.outcome_counts()
    (alert,) = monitor_of(deployment, lambda: now_ms() + 6 * DAY).run_round().alerts
    assert (alert.event, alert.breach.result.rule) == ("end", "unreadExpiry")


def test_an_existing_topic_breaches_by_its_own_retention_and_stays_so_once_records_are_gone(deployment):
    raw = deployment.create_topic("theirs", 4, {"retention.ms": str(2 * DAY)})
    deployment.stream(f"topics: {{raw: {raw}}}")
    deployment.send([event(0)], partition=0)
    deployment.drain()
    deployment.outcome_counts()
    deployment.send([event(1)], partition=0)
    deployment.send([event(2)], partition=0, timestamp=1)  # Kafka keeps it as long as the one before.
    assert after(deployment, 0, "unreadExpiry").verdict == "met"
    assert "in 12h. Get the gate running" in after(deployment, 1.5, "unreadExpiry").summary
    deployment.cluster.trim({deployment.cluster.topic(raw).partitions[0]: 3})
    result = after(deployment, 0, "unreadExpiry")
    assert (result.verdict, result.value) == ("breached", 2)
    assert "headrace seek events past-gap" in result.summary


def test_a_backlog_breaches_at_half_of_retention_bytes(deployment):
    raw = deployment.create_topic("theirs", 4, {"retention.ms": "-1", "retention.bytes": "100000"})
    deployment.stream(f"topics: {{raw: {raw}}}")
    verdicts = []
    for _ in range(2):
        deployment.send([event(n, note="x" * 1_000) for n in range(40)], partition=1)
        verdicts.append(after(deployment, 1_000, "unreadExpiry").verdict)
    assert verdicts == ["met", "breached"]


def test_another_stream_s_validated_topic_breaches_by_that_stream_s_retention(deployment):
    deployment.stream(name="first", more=KEPT)
    validated = deployment.topic("validated", "first")
    deployment.send([event(1)], "first")
    deployment.drain()
    deployment.outcome_counts("first")
    write_stream(deployment.root, pipeline=f"topics: {{raw: {validated}}}")
    deployment.apply()
    delete_expired(deployment.catalog, validated, 10 * DAY, now_ms() + DAY)
    assert after(deployment, 5, "unreadExpiry").verdict == "met"
    assert (
        "the retention of first can delete the oldest in 4d" in after(deployment, 7, "unreadExpiry").summary
    )


def test_open_quarantine_records_breach_at_half_of_the_retention(deployment):
    deployment.stream()
    deployment.send([event(1, -1)])
    deployment.drain()
    deployment.outcome_counts()
    assert after(deployment, 6, "quarantineExpiry") is None
    deployment.stream(more=KEPT)
    assert after(deployment, 4.9, "quarantineExpiry").verdict == "met"
    result = after(deployment, 6, "quarantineExpiry")
    assert result.verdict == "breached" and "in 4d. See `headrace quarantine list events`" in result.summary
    assert deployment.status()["health"] == "degraded"
