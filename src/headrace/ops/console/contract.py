"""A contract as documentation. A field's `examples` are left out, as they may be real values."""

from collections.abc import Iterator
from typing import Any

from headrace.catalog.manifest import Manifest
from headrace.contracts.contract import Contract
from headrace.contracts.odcs.custom_properties import REMOVE_AFTER, custom_property
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import Property
from headrace.contracts.stream import Stream
from headrace.ops.console.charts import bounded

_TERMS = ("metric", "arguments", "implementation", "query", "unit")


def described(stream: Stream, manifest: Manifest | None) -> dict[str, Any]:
    """Ready for JSON."""
    contract = stream.contract
    home = manifest.keys.updated(stream).partitioned if manifest else stream.home
    record, *fields = contract.layout.properties
    return {
        "label": contract.label,
        "version": contract.version,
        "mode": stream.pipeline.mode,
        "about": {
            key: text
            for key in ("purpose", "usage", "limitations")
            if (text := contract.source["description"][key].text)
        },
        "owner": contract.owner,
        "team": contract.source["team"]["name"].text or None,
        "fields": [_field(contract, home, one) for one in fields],
        "rules": [_rule(one) for one in record.part["quality"].entries()],
        "objectives": [bounded(one) for one in contract.objectives],
        "consumers": [
            {"name": one.name, "reads": sorted(one.reads - {""}), "groups": sorted(one.groups)}
            for one in contract.consumers
        ],
        "unenforced": list(map(str, contract.unenforced)),
    }


def _field(contract: Contract, home: tuple[str, ...], prop: Property) -> dict[str, Any]:
    path, part = prop.field.path, prop.part
    marks = {
        "required": part["required"].value,
        "primary key": path in contract.primary_key,
        "home key": path in home,
        "personal": path in contract.personal,
        "deprecated": part["deprecated"].value,
    }
    return {
        "path": path,
        "type": prop.logical_type,
        "description": part["description"].text,
        "marks": [mark for mark, holds in marks.items() if holds],
        "remove_after": custom_property(part, REMOVE_AFTER).text or None,
        "semantics": {key: str(value) for key, value in contract.semantics.get(path, {}).items()},
        "rules": list(_rules(prop)),
    }


def _rules(prop: Property) -> Iterator[dict[str, Any]]:
    if values := prop.part["enum"].entries():
        yield _plain("enum", ", ".join((one["value"] or one).text for one in values))
    yield from (_plain(name, _words(prop.options[name])) for name in prop.options.value or ())
    yield from map(_rule, prop.part["quality"].entries())


def _plain(name: str, terms: str) -> dict[str, Any]:
    return {"name": name, "terms": terms, "severity": "error", "description": ""}


def _rule(rule: YamlNode) -> dict[str, Any]:
    keys = [key for key in rule.value if key in _TERMS or key.startswith("must")]
    terms = [_words(rule[key]) if key == "implementation" else f"{key}: {_words(rule[key])}" for key in keys]
    return {
        "name": (rule["id"] or rule["name"] or rule["metric"]).text or "check",
        "terms": "\n".join(terms),
        "severity": rule["severity"].text or "error",
        "description": rule["description"].text,
    }


def _words(part: YamlNode, indent: str = "") -> str:
    """Much as the file has it."""
    if isinstance(part.value, list):
        return ", ".join(_words(one) for one in part.each())
    if not isinstance(part.value, dict):
        return part.text
    gaps = {key: "\n" if isinstance(value, dict) else " " for key, value in part.value.items()}
    return "\n".join(f"{indent}{key}:{gap}{_words(part[key], indent + '  ')}" for key, gap in gaps.items())
