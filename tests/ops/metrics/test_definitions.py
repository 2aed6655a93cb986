"""The docs, the alert rules and the dashboard, against the list of metrics."""

import json
import re
import subprocess

from ruamel.yaml import YAML

from headrace.ops.metrics.definitions import METRICS
from tests.kafka_workspace import REPOSITORY
from tests.programs import program

KNOWN = {metric.name: metric for metric in METRICS}
ALERTS = REPOSITORY / "ops/alerts.yaml"
PANELS = [
    target["expr"].replace("$__rate_interval", "5m")
    for panel in json.loads((REPOSITORY / "ops/dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]
USE = re.compile(r"(?:max by \(([^)]*)\) \((?:rate\()?)?(headrace_\w+)(?:\{([^}]*)\})?")


def test_the_docs_list_every_metric_as_it_is_defined():
    rows = re.findall(
        r"^\| `(headrace_\w+)` \| (.*) \| (\w+) \| (.*) \|$",
        (REPOSITORY / "docs/metrics.md").read_text(),
        re.M,
    )
    assert rows == [
        (one.name, ", ".join(one.labels[1:]), "Kafka" if one.shared else "Worker", one.help)
        for one in METRICS
    ]


def test_queries_use_real_metrics_and_labels_and_never_count_a_ledger_once_for_each_worker():
    alerts = [rule["expr"] for rule in YAML(typ="safe").load(ALERTS)["groups"][0]["rules"]]
    for query in (*alerts, *PANELS):
        uses = USE.findall(query)
        assert uses, query
        for kept, name, matchers in uses:
            labels = {*re.findall(r"\w+", kept), *re.findall(r"(\w+)[=!]", matchers)}
            assert labels <= set(KNOWN[name].labels), query
            assert kept or not KNOWN[name].shared, query


def test_promtool_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(PANELS)]
    (panels := tmp_path / "panels.yaml").write_text(
        json.dumps({"groups": [{"name": "panels", "rules": rules}]})
    )
    done = subprocess.run(
        [program("promtool"), "check", "rules", ALERTS, panels], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
