"""Our rule for events that are too late or from the future, judged against their first arrival."""

import polars as pl

from headrace.contracts.odcs.node import YamlNode, known_keys, length_ms
from headrace.contracts.odcs.properties import Property, RecordLayout, subject
from headrace.contracts.rules.metrics import Test
from headrace.contracts.rules.options import reading_of
from headrace.contracts.rules.rule import ARRIVED, about
from headrace.contracts.sql import terms

_DAY_MS = terms.DAY * 1000


def timeliness(settings: YamlNode, holder: Property, layout: RecordLayout) -> tuple[Property, Test] | None:
    """The property that is judged, and how; None if the rule was reported as faulty."""
    known_keys(settings, ("field", "maxAge", "maxAhead"))
    if not (settings["maxAge"] or settings["maxAhead"] or settings.is_faulty):
        settings.fault("arrival needs a bound; write it like {maxAge: 24h, maxAhead: 5m}")
    age, ahead = length_ms(settings["maxAge"]), length_ms(settings["maxAhead"])
    if settings.is_faulty or not (prop := subject(settings, holder, layout)):
        return None
    with settings.reporting():
        late, early = _outside(prop, age, ahead)
        too_late = f"is more than {settings['maxAge'].text} before the record's arrival"
        too_early = f"is more than {settings['maxAhead'].text} after the record's arrival"
        messages = [about(prop.field, layout.personal, complaint) for complaint in (too_late, too_early)]
        return prop, (late | early, pl.when(late).then(messages[0]).otherwise(messages[1]))
    return None


def _outside(prop: Property, age: int | None, ahead: int | None) -> tuple[pl.Expr, pl.Expr]:
    """A date is in time if any moment of its day is."""
    event, arrived = _times(prop)
    is_day = prop.field.dtype == pl.Date or (prop.field.dtype == pl.String and prop.logical_type == "date")
    late = pl.lit(False) if age is None else event < arrived - age - (_DAY_MS - 1 if is_day else 0)
    return late, pl.lit(False) if ahead is None else event > arrived + ahead


def _times(prop: Property) -> tuple[pl.Expr, pl.Expr]:
    """The event and its arrival in milliseconds, on the clock that the event is written by."""
    column, dtype, instant = prop.field.column, prop.field.dtype, pl.col(ARRIVED)
    local = instant.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(prop.zone or "UTC")
    wall = local.dt.replace_time_zone(None).to_physical()
    if isinstance(dtype, pl.Datetime):
        return column.to_physical() // int(1 / terms.tick(dtype) / 1000), instant if dtype.time_zone else wall
    if dtype == pl.Date:
        return column.to_physical().cast(pl.Int64) * _DAY_MS, wall
    if dtype == pl.String and prop.logical_type in ("date", "timestamp"):
        zoned, unzoned = reading_of(prop)
        return pl.coalesce(zoned, unzoned) // 1000, pl.when(zoned.is_null()).then(wall).otherwise(instant)
    raise ValueError(f"{prop.field.path} is not a timestamp or date, so it cannot be held against arrival")
