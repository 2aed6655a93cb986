import pytest

from headrace.core.clock import now_ms
from headrace.governance.files import read_tree
from headrace.ops.risk import assess_risk
from tests.events import write_stream
from tests.governance.driver import policy

CONTRACT = "contracts/events.odcs.yaml"
GRANT = "customProperties: [{property: overrides, value: [{rule: minimum, by: developer}]}]\nstatus:"


@pytest.mark.parametrize(
    ("file", "old", "new", "risks"),
    [
        (CONTRACT, "status:", "# A remark.\nstatus:", {"stream/events": "low"}),
        (CONTRACT, "minimum: 0", "minimum: -5", {"stream/events": "high"}),
        (CONTRACT, "minimum: 0", "minimun: 0", {"stream/events": "high"}),
        (CONTRACT, "status:", GRANT, {"stream/events": "high"}),
        ("ops/policy.yaml", "rules:", "# A remark.\nrules:", {"policy": "high"}),
    ],
)
def test_risk_follows_from_the_files_alone(tmp_path, file, old, new, risks):
    write_stream(tmp_path)
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/policy.yaml").write_text(policy())
    before = read_tree(tmp_path)
    after = before | {file: before[file].replace(old, new).replace("1.0.0", "1.1.0")}
    assert assess_risk(before, after, now_ms()) == risks
