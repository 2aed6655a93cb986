"""Every metric. The docs, the alert rules and the dashboard are tested against this list."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from headrace.catalog.health import HealthState
from headrace.core.clock import parse_time
from headrace.ops.metrics.heartbeat import State as JobState

#: What one set of series is about. `worker` and `job` differ between workers; all others come from Kafka.
Subject = Literal["stream", "connector", "join", "job", "worker"]
#: The values of a metric's own labels, and then its value. With a value of None there is no series.
Sample = tuple[Any, ...]

MOST_GROUPS = 64
_OUTCOMES = ("accepted", "quarantined", "duplicates")
_MARKS = ("degraded", "observed", "overridden")


@dataclass(frozen=True)
class MetricDefinition:
    name: str
    subject: Subject
    help: str
    #: Reads one subject's status.
    read: Callable[[Any], Iterable[Sample]]
    own_labels: tuple[str, ...] = ()

    @property
    def kind(self) -> Literal["counter", "gauge"]:
        return "counter" if self.name.endswith("_total") else "gauge"

    @property
    def shared(self) -> bool:
        """Whether every worker reports the same value, so that workers must not be added up."""
        return self.subject not in ("worker", "job")

    @property
    def labels(self) -> tuple[str, ...]:
        """Prometheus keeps `job` for itself."""
        named = {"worker": (), "job": ("task",)}.get(self.subject, (self.subject,))
        return ("env", *named, *self.own_labels)


def _value(*path: str, convert: Callable[[Any], float] = float) -> Callable[[Any], Iterable[Sample]]:
    def read(status: Any) -> Iterable[Sample]:
        for key in path:
            status = status.get(key) if status else None
        return [(None if status is None else convert(status),)]

    return read


def _time(*path: str) -> Callable[[Any], Iterable[Sample]]:
    return _value(*path, convert=lambda text: parse_time(text) / 1_000)


def _counts(*keys: str) -> Callable[[Any], Iterable[Sample]]:
    return lambda status: [(key, status[key]) for key in keys]


def _one_of(key: str, states: Sequence[str]) -> Callable[[Any], Iterable[Sample]]:
    return lambda status: [(state, status[key] == state) for state in states]


def _by(dimension: str, keys: Sequence[str]) -> Callable[[Any], Iterable[Sample]]:
    return lambda status: [
        (label, key, counts.get(key, 0)) for label, counts in status[dimension].items() for key in keys
    ]


def _unknown_fields(status: Any) -> Iterable[Sample]:
    return [(path, counts["accepted"]) for path, counts in status["unknown_fields"].items()]


def _consumer_lag(status: Any) -> Iterable[Sample]:
    lags = [(group, one["lag"]) for group, one in status["consumers"].items()]
    return sorted(lags, key=lambda pair: -pair[1])[:MOST_GROUPS]


def _breached(status: Any) -> Iterable[Sample]:
    """The word of a monitor that has fallen silent is not repeated."""
    breached = {one["rule"] for one in status["breaches"]}
    return [(one["rule"], one["kind"], one["rule"] in breached) for one in _judged(status)]


def _judged(status: Any) -> list[Any]:
    return list(status["objectives"]) if status["monitored"] else []


_GATE = ("ok", "waiting", "unattended")
_CONNECTOR = ("ok", "finished", "unattended", "waiting", "failed")

# fmt: off
METRICS = (
    MetricDefinition("headrace_received_total", "stream", "Raw records read", _value("received")),
    MetricDefinition("headrace_records_total", "stream", "Records by outcome", _counts(*_OUTCOMES), ("outcome",)),
    MetricDefinition("headrace_incomplete_total", "stream", "Records that lacked a required field or did not decode",
           _value("incomplete")),
    MetricDefinition("headrace_marked_total", "stream", "Records accepted with a warning, by observing or by override",
           _counts(*_MARKS), ("mark",)),
    MetricDefinition("headrace_rule_breaks_total", "stream", "Records that broke a rule, by what came of it",
           _by("rules", ("quarantined", *_MARKS)), ("rule", "effect")),
    MetricDefinition("headrace_producer_records_total", "stream", "Records by producer and outcome",
           _by("producers", _OUTCOMES), ("producer", "outcome")),
    MetricDefinition("headrace_contract_records_total", "stream", "Records by contract version and outcome",
           _by("contracts", _OUTCOMES), ("contract", "outcome")),
    MetricDefinition("headrace_unknown_field_records_total", "stream",
           "Accepted records with a field not in the schema", _unknown_fields, ("field",)),
    MetricDefinition("headrace_replayed_total", "stream", "Records judged again from quarantine", _value("replayed")),
    MetricDefinition("headrace_recovered_total", "stream", "Replayed records that were accepted", _value("recovered")),
    MetricDefinition("headrace_discarded_total", "stream", "Quarantined records closed without a replay",
           _value("discarded")),
    MetricDefinition("headrace_expired_total", "stream", "Open quarantine records that the retention deleted",
           _value("expired")),
    MetricDefinition("headrace_lag_records", "stream", "Raw offsets not yet read", _value("lag")),
    MetricDefinition("headrace_in_flight_records", "stream", "Records on their way home", _value("in_flight")),
    MetricDefinition("headrace_workers", "stream", "Workers in the stream's group", _value("workers")),
    MetricDefinition("headrace_gate_state", "stream", "1 for the gate's state", _one_of("gate", _GATE), ("state",)),
    MetricDefinition("headrace_health_state", "stream", "1 for the stream's health",
           _one_of("health", get_args(HealthState)), ("state",)),
    MetricDefinition("headrace_monitored", "stream", "1 if a monitor has judged the stream in the last minute",
           _value("monitored")),
    MetricDefinition("headrace_newest_accepted_timestamp_seconds", "stream", "When the newest accepted record arrived",
           _time("newest", "accepted")),
    MetricDefinition("headrace_newest_event_timestamp_seconds", "stream", "The newest accepted event time",
           _time("newest", "event")),
    MetricDefinition("headrace_quarantine_open_records", "stream", "Open records in quarantine",
           _value("quarantine", "open")),
    MetricDefinition("headrace_quarantine_oldest_timestamp_seconds", "stream",
           "When the oldest open record was quarantined", _time("quarantine", "oldest")),
    MetricDefinition("headrace_objective_value", "stream", "The last reading, in seconds, percent or records",
           lambda status: [(one["rule"], one["kind"], one["value"]) for one in _judged(status)],
           ("objective", "kind")),
    MetricDefinition("headrace_objective_breached", "stream", "1 while an objective is breached", _breached,
           ("objective", "kind")),
    MetricDefinition("headrace_unacknowledged_breaches", "stream", "Open breaches that no one has acknowledged",
           lambda status: [(sum(not one["acknowledged"] for one in status["breaches"]),)]),
    MetricDefinition("headrace_time_to_acknowledge_seconds", "stream", "The median of the last 100 acknowledgements",
           _value("time_to_acknowledge", "median_seconds")),
    MetricDefinition("headrace_undelivered_alerts", "stream", "Alerts that no webhook has taken yet",
           _value("undelivered_alerts")),
    MetricDefinition("headrace_consumer_lag_records", "stream", "Validated offsets that a group has yet to read",
           _consumer_lag, ("group",)),
    MetricDefinition("headrace_connector_state", "connector", "1 for the connector's health",
           _one_of("health", _CONNECTOR), ("state",)),
    MetricDefinition("headrace_connector_items_total", "connector", "Items delivered since the last reset",
           _value("items")),
    MetricDefinition("headrace_connector_gaps_total", "connector", "Gaps recorded since the last reset",
           _value("gap_count")),
    MetricDefinition("headrace_connector_finished_timestamp_seconds", "connector", "When the last pass ended",
           _time("finished_at")),
    MetricDefinition("headrace_join_state", "join", "1 for the join's state", _one_of("health", _GATE), ("state",)),
    MetricDefinition("headrace_join_records_total", "join", "Records by outcome",
           _counts("joined", "late", "set_aside"), ("outcome",)),
    MetricDefinition("headrace_join_matches_total", "join", "Pairs written", _value("matches")),
    MetricDefinition("headrace_join_lag_records", "join", "Offsets not yet read", _value("lag")),
    MetricDefinition("headrace_task_state", "job", "1 for the state of a gate, join or connector on this worker",
           _one_of("state", get_args(JobState)), ("state",)),
    MetricDefinition("headrace_task_records_total", "job", "Records that this worker has handled", _value("records")),
    MetricDefinition("headrace_task_setbacks_total", "job", "Steps that failed on this worker", _value("setbacks")),
    MetricDefinition("headrace_task_step_timestamp_seconds", "job", "When its last step on this worker ended",
           _value("stepped", convert=lambda time: time / 1_000)),
    MetricDefinition("headrace_status_readable", "worker", "1 if this scrape could read the status from Kafka",
           _value("readable")),
)
# fmt: on
