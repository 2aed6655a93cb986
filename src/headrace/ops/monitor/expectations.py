"""Great Expectations on a sample. It takes seconds to import, so import this only for such a rule."""

import logging
import math
import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.odcs.properties import FrameField
from headrace.contracts.rules.objectives import Objective
from headrace.contracts.stream import Stream
from headrace.core.errors import InvalidFiles
from headrace.ops.monitor.evidence import Measurement, unknown
from headrace.ops.monitor.ledger_objectives import too_few

os.environ["GX_ANALYTICS_ENABLED"] = "false"
# It logs the text of errors, which may quote a record.
logging.getLogger("great_expectations").setLevel(logging.CRITICAL + 1)

import great_expectations as gx  # noqa: E402
from great_expectations.data_context.types import base  # noqa: E402
from great_expectations.expectations import registry  # noqa: E402

#: Great Expectations has one context for the whole process.
_LOCK = threading.Lock()


def check_expectation(stream: Stream, objective: Objective) -> None:
    """Raises InvalidFiles for an expectation that cannot be built, or that names no column of the stream."""
    assert objective.expectation
    (kind, arguments), known = objective.expectation, registry.list_registered_expectation_implementations()
    paths = [one.path for one in _leaves(FrameField.record(stream.schema.columns))]
    named = [str(arguments[key]) for key in ("column", "column_A", "column_B") if key in arguments]
    try:
        if kind not in known:
            raise ValueError(f"Great Expectations has no {kind}{suggestion(kind, known)}")
        for path in set(named) - set(paths):
            raise ValueError(f"there is no field {path}{suggestion(path, paths)}")
        _built(objective)
    except (ValueError, TypeError, gx.exceptions.GreatExpectationsError) as error:
        raise InvalidFiles([replace(objective.place, message=" ".join(str(error).split()))]) from None


def run_expectations(
    objectives: Sequence[Objective], sample: pl.DataFrame, personal: Collection[str]
) -> dict[str, Measurement]:
    """Runs them as one suite, and returns the measurements by objective."""
    measured = {one.name: too_few(one, sample.height) for one in objectives}
    if ready := {one.name: one for one in objectives if sample.height >= one.least_records}:
        frame = sample.select(map(_column, _leaves(FrameField.record(sample.schema)))).to_pandas()
        with _LOCK:
            batch = _source().get_batch({"dataframe": frame})
            suite = gx.ExpectationSuite("sample", expectations=[_built(one) for one in ready.values()])
            outcomes = batch.validate(suite).results
        for outcome in outcomes:
            name = outcome.expectation_config.meta["rule"]
            measured[name] = _measurement(ready[name], outcome, sample.height, personal)
    return measured


def _measurement(objective: Objective, outcome: Any, records: int, personal: Collection[str]) -> Measurement:
    """Takes only a number from the outcome, and for a personal field only the share that failed."""
    assert objective.expectation
    kind, arguments = objective.expectation
    # After an error this holds either the flag, or one entry for each metric that failed.
    if outcome.exception_info and outcome.exception_info.get("raised_exception", True):
        return unknown(f"{kind} cannot be computed on the sample; check the field's type")
    if outcome.success and outcome.result.get("missing_count") == records:
        return unknown(f"{kind} has nothing to judge: all {records:,} sampled values are null")
    summary = f"{kind} {'holds' if outcome.success else 'fails'} on {records:,} sampled records"
    share, seen = outcome.result.get("unexpected_percent"), outcome.result.get("observed_value")
    if share is not None:
        return Measurement(bool(outcome.success), float(share), f"{summary}: {share:.4g}% are unexpected")
    hidden = set(re.findall(r"[\w.]+", str(arguments))) & set(personal)
    seen = seen.item() if hasattr(seen, "item") and getattr(seen, "size", 0) == 1 else seen
    if hidden or not isinstance(seen, int | float) or not math.isfinite(seen):
        return Measurement(bool(outcome.success), None, summary)
    return Measurement(bool(outcome.success), float(seen), f"{summary}: it is {seen:.6g}")


def _built(objective: Objective) -> Any:
    assert objective.expectation
    kind, arguments = objective.expectation
    return registry.get_expectation_impl(kind)(**{**arguments, "meta": {"rule": objective.name}})


@cache
def _source() -> Any:
    config = base.DataContextConfig(
        store_backend_defaults=base.InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=base.ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    sources = gx.get_context(project_config=config, mode="ephemeral").data_sources
    asset = sources.add_pandas("samples").add_dataframe_asset("sample")
    return asset.add_batch_definition_whole_dataframe("all")


def _leaves(record: FrameField) -> Iterator[FrameField]:
    for child in map(record.child, record.children):
        yield from _leaves(child) if child.children else [child]


def _column(leaf: FrameField) -> pl.Expr:
    return (leaf.column.cast(pl.Float64) if leaf.dtype == pl.Decimal else leaf.column).alias(leaf.path)
