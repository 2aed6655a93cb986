"""Targets for a workspace's other files: pipelines, connectors and the policy."""

from dataclasses import dataclass
from functools import cache

from fuzz.examples import ROOT, as_json, documents, files
from fuzz.mutations import of_json
from fuzz.target import Target
from headrace.config.documents import Document, parse_document
from headrace.connectors.config.connector import parse_connector
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError
from headrace.governance.policy import parse_policy

_FILE = "pipelines/fuzzed.yaml"
_EXAMPLES = Workspace(ROOT)
_document, _schema = cache(_EXAMPLES.document), cache(_EXAMPLES.schema)
_MORE = [
    {"input": "json", "start": "2026-01-31T08:00:00Z", "topics": {"raw": "orders"}, "mode": "observe"},
    {"masked": {"hash": ["customer_email"]}, "autoPause": {"percent": 5, "window": "1m"}},
    {"dedupe": {"version": "event_time", "ignore": ["lat"], "updates": "accept"}},
    {"rateLimits": [{"per": "customer_id", "limit": 5, "window": "1m"}]},
]


@dataclass(frozen=True)
class _Fuzzed(Workspace):
    """The example workspace with one more pipeline. It opens no file but the examples."""

    pipeline: Document

    def pipeline_files(self):
        return {**super().pipeline_files(), "fuzzed": _FILE}

    def document(self, file):
        return self.pipeline if file == _FILE else _document(_example(file))

    def schema(self, file):
        return _schema(_example(file))


def _example(file):
    if file not in _example_files():
        raise ConfigError(f"{file} is not an example")
    return file


@cache
def _example_files():
    folders = ("contracts", "pipelines", "schemas")
    return {f"{folder}/{path.name}" for folder in folders for path in (ROOT / folder).iterdir()}


def _pipeline(data):
    workspace = _Fuzzed(ROOT, parse_document(data, _FILE))
    return bool((workspace.join if "fuzzed" in workspace.join_names() else workspace.stream)("fuzzed"))


def _pipeline_seeds():
    [orders] = documents("pipelines/orders.yaml")
    sources = {key: orders[key] for key in ("contract", "schema")}
    previous = {"previous": {**sources, "retires": "2030-01-01", "up": {"lat": "lon + 1"}}}
    more = (sources | keys for keys in (*_MORE, previous))
    return [*files("pipelines/*.yaml"), *as_json(*documents("pipelines/*.yaml"), *more)]


def _both_spellings(pattern):
    return lambda: [*files(pattern), *as_json(*documents(pattern))]


PIPELINE = Target(_pipeline, _pipeline_seeds, of_json)
CONNECTOR = Target(
    lambda data: bool(parse_connector(parse_document(data, "connector.yaml")).walk_digest(None)),
    _both_spellings("examples/connectors/*.yaml"),
    of_json,
)
POLICY = Target(
    lambda data: bool(parse_policy(data.decode(errors="replace"), "prod")),
    _both_spellings("ops/policy.yaml"),
    of_json,
)
