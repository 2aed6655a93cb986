"""Changes to how a stream or a join is run. They need no new version, but each has a risk."""

from collections.abc import Iterator
from typing import Any

from headrace.config.documents import Document, Section
from headrace.contracts.diff.model import BOTH, CONSUMERS, PRODUCERS, ChangeRating, ContractChange
from headrace.contracts.join import JoinPipeline
from headrace.contracts.pipeline import Pipeline
from headrace.schemas.model.resolution import level_checks

_JUDGED_ELSEWHERE = ("contract", "schema", "previous", "rateLimits")
_FIXED = "the first apply fixed it, so undo this, or start anew under another name"
#: Whom a change to each key may affect, where that is not just consumers.
_AFFECTS = {"input": PRODUCERS, "autoPause": BOTH, "tombstones": BOTH, "dedupe": BOTH, "topics": BOTH}


def pipeline_changes(
    old: Pipeline, new: Pipeline, document: Document, *, read: bool
) -> Iterator[ContractChange]:
    """`read` says whether the stream has declared consumers."""
    for key, before, after in changed_keys(old, new):
        steps = key.split(".")
        if steps[0] not in _JUDGED_ELSEWHERE:
            weight, fix = _weigh(key, before, after, read)
            breaks = _AFFECTS.get(steps[0], PRODUCERS if after == "enforce" else CONSUMERS) if weight else ()
            kind = "identity" if key == "dedupe.version" else "pipeline"
            yield ContractChange(
                weight, kind, document.finding(steps, ""), _told(key, before, after), fix, breaks
            )
    yield from _limit_changes(old, new, document)


def join_changes(old: JoinPipeline, new: JoinPipeline, document: Document) -> Iterator[ContractChange]:
    for key, before, after in changed_keys(old, new):
        weight, fix = (
            (ChangeRating.RISKY, "tell its consumers")
            if key == "join.grace"
            else (ChangeRating.REFUSED, _FIXED)
        )
        yield ContractChange(
            weight, "join", document.finding(key.split("."), ""), _told(key, before, after), fix, CONSUMERS
        )


def changed_keys(old: Section, new: Section, stem: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each by its dotted name in the file, with both values."""
    for name, field in type(new).model_fields.items():
        key, before, after = stem + (field.alias or name), getattr(old, name), getattr(new, name)
        if isinstance(before, Section) and type(before) is type(after):
            yield from changed_keys(before, after, f"{key}.")
        elif set(before) != set(after) if key in ("dedupe.ignore", "masked.hash") else before != after:
            yield key, before, after


def _weigh(key: str, before: Any, after: Any, read: bool) -> tuple[ChangeRating, str]:
    if key.startswith("topics.") or (key == "partitions" and before and after):
        return ChangeRating.REFUSED, _FIXED
    if key == "dedupe.version":
        return (
            ChangeRating.REFUSED,
            "it is part of a record's identity, so undo this, or start another stream",
        )
    if key == "mode" and after == "observe" and read:
        return (
            ChangeRating.REFUSED,
            "declared consumers rely on the rules, so give new ones severity: warning instead",
        )
    if (key == "compatibility" and level_checks(after) >= level_checks(before)) or (
        key == "dedupe.window" and after > before
    ):
        return ChangeRating.SAFE, ""
    return ChangeRating.RISKY, "tell those whom it affects"


def _told(key: str, before: object, after: object) -> str:
    if before is None or after is None:
        return f"{key} is {'set' if before is None else 'no longer set'}"
    return f"{key} goes from {before} to {after}"


def _limit_changes(old: Pipeline, new: Pipeline, document: Document) -> Iterator[ContractChange]:
    limits = {limit.counter: limit for limit in old.rate_limits}
    for index, limit in enumerate(new.rate_limits):
        before, place = limits.pop(limit.counter, None), document.finding(["rateLimits", index], "")
        title = f"the rate limit per {limit.scope.lstrip('.')}"
        if before is None or limit.limit < before.limit:
            message = f"{title} is {'lower' if before else 'new'}"
            yield ContractChange(
                ChangeRating.RISKY, "limit", place, message, "make sure that traffic fits", PRODUCERS
            )
        elif limit.on_outage != before.on_outage:
            message = f"{title} is now to {limit.on_outage} in an outage"
            yield ContractChange(
                ChangeRating.RISKY, "limit", place, message, "tell those whom it affects", BOTH
            )
        elif limit.limit > before.limit:
            yield ContractChange(ChangeRating.SAFE, "limit", place, f"{title} is higher")
    for limit in limits.values():
        place, message = (
            document.finding(["rateLimits"], ""),
            f"a rate limit per {limit.scope.lstrip('.')} is gone",
        )
        yield ContractChange(
            ChangeRating.RISKY, "limit", place, message, "make sure that readers can keep up", CONSUMERS
        )
