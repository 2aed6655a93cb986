from headrace.catalog.pause import pause_stream
from headrace.core.clock import now_ms
from headrace.ops.metrics.definitions import METRICS
from headrace.ops.monitor.watch import judge_once
from tests.ops.monitor.test_on_kafka import monitor_of


def series(deployment):
    status = deployment.status()
    return {one.name: list(one.read(status)) for one in METRICS if one.subject == "stream"}


def test_unknown_fields_are_exported_and_a_paused_stream_s_old_results_are_not(deployment):
    deployment.stream("input: json")
    deployment.send([b'{"id": "1", "amount": 1, "coupon": 5}'])
    deployment.drain()
    deployment.outcome_counts()
    pause_stream(deployment.catalog, "events", "an incident")
    monitor_of(deployment, lambda: now_ms() - 61_000).run_round()
    deployment.read_topic(f"{deployment.env.prefix}headrace.health")
    found = series(deployment)
    assert found["headrace_unknown_field_records_total"] == [("coupon", 1)]
    assert (found["headrace_monitored"], found["headrace_objective_breached"]) == ([(0,)], [])
    judge_once(deployment.workspace, deployment.env)
    deployment.read_topic(f"{deployment.env.prefix}headrace.health")
    assert series(deployment)["headrace_objective_breached"] == [("unreadExpiry", "unreadExpiry", False)]
