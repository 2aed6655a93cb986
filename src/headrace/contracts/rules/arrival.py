"""`arrival: {maxAge: 24h, maxAhead: 5m}`: how far an event's time may lie from its first arrival."""

from collections.abc import Iterator

import polars as pl

from headrace.contracts.odcs.properties import Property
from headrace.contracts.rules.options import parsed_time
from headrace.contracts.rules.rule import ARRIVED, Rule, RuleDefinition, value_message
from headrace.contracts.sql.terms import DAY, tick

_DAY_MS = DAY * 1000


def compile_arrival(rule: RuleDefinition) -> Iterator[Rule]:
    settings, max_age, max_ahead = rule.settings, rule.settings["maxAge"], rule.settings["maxAhead"]
    settings.check_keys(("field", "maxAge", "maxAhead"))
    if not (max_age or max_ahead or settings.is_faulty):
        settings.fault("arrival needs a bound; write it like {maxAge: 24h, maxAhead: 5m}")
    age, ahead = max_age.duration_ms(), max_ahead.duration_ms()
    if settings.is_faulty or not (prop := rule.subject()):
        return
    with settings.reporting():
        field, personal, (event, arrived) = prop.field, rule.layout.personal, _times(prop)
        # A date is in time if any moment of its day is.
        is_day = field.dtype == pl.Date or (field.dtype == pl.String and prop.logical_type == "date")
        late = pl.lit(False) if age is None else event < arrived - age - (_DAY_MS - 1 if is_day else 0)
        early = pl.lit(False) if ahead is None else event > arrived + ahead
        too_late = value_message(field, personal, f"is more than {max_age.text} before the record's arrival")
        too_soon = value_message(field, personal, f"is more than {max_ahead.text} after the record's arrival")
        message = pl.when(late).then(too_late).otherwise(too_soon)
        yield Rule(rule.name, field, late | early, message, rule.severity)


def _times(prop: Property) -> tuple[pl.Expr, pl.Expr]:
    """The event and its arrival in milliseconds: both in UTC, or both on the event's local clock."""
    column, dtype, instant = prop.field.column, prop.field.dtype, pl.col(ARRIVED)
    local = instant.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(prop.zone or "UTC")
    wall = local.dt.replace_time_zone(None).to_physical()
    if isinstance(dtype, pl.Datetime):
        return column.to_physical() // int(1 / tick(dtype) / 1000), instant if dtype.time_zone else wall
    if dtype == pl.Date:
        return column.to_physical().cast(pl.Int64) * _DAY_MS, wall
    if dtype == pl.String and prop.logical_type in ("date", "timestamp"):
        zoned, unzoned = parsed_time(prop)
        return pl.coalesce(zoned, unzoned) // 1000, pl.when(zoned.is_null()).then(wall).otherwise(instant)
    raise ValueError(f"{prop.field.path} is not a timestamp or date, so it cannot be held against arrival")
