"""A contract as documentation. A field's `examples` are left out, as they may be real values."""

from collections.abc import Iterator
from typing import Any

from headrace.catalog.manifest import Manifest
from headrace.contracts.contract import Contract
from headrace.contracts.odcs.custom_properties import REMOVE_AFTER, custom_property
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import Property
from headrace.contracts.rules.objectives import Objective
from headrace.contracts.stream import Stream

_TERMS = ("metric", "arguments", "implementation", "query", "unit")


def describe_contract(stream: Stream, manifest: Manifest | None) -> dict[str, Any]:
    """For JSON."""
    contract, about = stream.contract, stream.contract.source["description"]
    home = manifest.keys.updated(manifest.settled(stream)).partitioned if manifest else stream.home
    return {
        "label": contract.label,
        "version": contract.version,
        "mode": stream.pipeline.mode,
        "about": {key: about[key].text for key in ("purpose", "usage", "limitations") if about[key].text},
        "owner": contract.owner,
        "team": contract.source["team"]["name"].text or None,
        "format": stream.schema.format.name if stream.pipeline.has_schema else None,
        **({"fields": [], "rules": []} if stream.members else _record(contract, home)),
        "types": [{"name": one.type_name, **_record(one.contract, home)} for one in stream.members],
        "objectives": [describe_objective(one) for one in contract.objectives],
        "consumers": [
            {"name": one.name, "reads": sorted(one.reads - {""}), "groups": sorted(one.groups)}
            for one in contract.consumers
        ],
        "unenforced": list(map(str, contract.unenforced)),
    }


def describe_objective(objective: Objective) -> dict[str, Any]:
    about = {"name": objective.name, "kind": objective.kind, "bounds": dict(objective.bounds)}
    return about | {"unit": objective.unit, "window_seconds": objective.window_ms // 1_000}


def _record(contract: Contract, home: tuple[str, ...]) -> dict[str, Any]:
    record, *fields = contract.layout.properties
    return {
        "fields": [_field(contract, home, one) for one in fields],
        "rules": [_rule(one) for one in record.node["quality"].entries()],
    }


def _field(contract: Contract, home: tuple[str, ...], prop: Property) -> dict[str, Any]:
    path, node = prop.field.path, prop.node
    marks = {
        "required": node["required"].value,
        "primary key": path in contract.primary_key,
        "home key": path in home,
        "personal": path in contract.personal,
        "deprecated": node["deprecated"].value,
    }
    return {
        "path": path,
        "type": prop.logical_type,
        "description": node["description"].text,
        "marks": [mark for mark, holds in marks.items() if holds],
        "remove_after": custom_property(node, REMOVE_AFTER).text or None,
        "semantics": {key: str(value) for key, value in contract.semantics.get(path, {}).items()},
        "rules": list(_rules(prop)),
    }


def _rules(prop: Property) -> Iterator[dict[str, Any]]:
    if values := prop.node["enum"].entries():
        yield _plain("enum", ", ".join((one["value"] or one).text for one in values))
    yield from (_plain(name, _as_text(prop.options[name])) for name in prop.options.value or ())
    yield from map(_rule, prop.node["quality"].entries())


def _plain(name: str, terms: str) -> dict[str, Any]:
    return {"name": name, "terms": terms, "severity": "error", "description": ""}


def _rule(rule: YamlNode) -> dict[str, Any]:
    keys = [key for key in rule.value if key in _TERMS or key.startswith("must")]
    terms = [("" if key == "implementation" else f"{key}: ") + _as_text(rule[key]) for key in keys]
    return {
        "name": (rule["id"] or rule["name"] or rule["metric"]).text or "check",
        "terms": "\n".join(terms),
        "severity": rule["severity"].text or "error",
        "description": rule["description"].text,
    }


def _as_text(node: YamlNode, indent: str = "") -> str:
    """Laid out much as in the YAML file."""
    if isinstance(node.value, list):
        return ", ".join(_as_text(one) for one in node.each())
    if not isinstance(node.value, dict):
        return node.text
    gaps = {key: "\n" if isinstance(value, dict) else " " for key, value in node.value.items()}
    return "\n".join(f"{indent}{key}:{gap}{_as_text(node[key], indent + '  ')}" for key, gap in gaps.items())
