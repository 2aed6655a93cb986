from headrace.client.brake import pause
from headrace.clock import now_ms
from headrace.ops.metrics.definitions import METRICS
from headrace.ops.monitor.watch import judge_once
from tests.ops.monitor.test_on_kafka import watch_of


def series(site):
    status = site.status()
    return {one.name: list(one.read(status)) for one in METRICS if one.subject == "stream"}


def test_unknown_fields_are_exported_and_a_paused_stream_s_old_results_are_not(site):
    site.stream("input: json")
    site.send([b'{"id": "1", "amount": 1, "coupon": 5}'])
    site.drain()
    site.books()
    pause(site.catalog, "events", "an incident")
    watch_of(site, lambda: now_ms() - 61_000).round()
    site.read_topic(f"{site.env.prefix}headrace.health")
    found = series(site)
    assert found["headrace_unknown_field_records_total"] == [("coupon", 1)]
    assert (found["headrace_monitored"], found["headrace_objective_breached"]) == ([(0,)], [])
    judge_once(site.workspace, site.env)
    site.read_topic(f"{site.env.prefix}headrace.health")
    assert series(site)["headrace_objective_breached"] == [("unreadExpiry", "unreadExpiry", False)]
