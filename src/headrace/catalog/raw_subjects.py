"""The subjects under which a raw topic's producers register their schemas."""

from collections.abc import Iterator

from headrace.contracts.stream import Stream
from headrace.schemas.registry import Registry


def producers_subject(registry: Registry, topic: str, version: Stream, own: Stream, ours: bool) -> str | None:
    """The raw topic's subject that guards one type's evolution; None if producers frame nothing with it."""
    if version.is_unframed or not version.pipeline.has_schema:
        return None
    by_topic, by_both = f"{topic}-value", f"{topic}-{own.schema.name}"
    one_schema = len({one.schema.text for one in version.types}) == 1
    usual = [by_topic, by_both] if one_schema else [by_both]
    return (
        usual[0]
        if ours or version.pipeline.input == "json"
        else next(filter(registry.latest, [*usual, own.schema.name]), None)
    )


def unenforced_rules(registry: Registry, subject: str) -> Iterator[str]:
    if (latest := registry.latest(subject)) and latest.rules:
        yield f"the rule set of the subject {subject} is not enforced: {', '.join(latest.rules)}"
