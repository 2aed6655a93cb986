"""The example workspace, with edits as a user would make them."""

from datetime import date
from pathlib import Path

from headrace.contracts.workspace import Workspace
from headrace.demo.files import write_workspace
from headrace.ops.check import check

TODAY = date(2027, 1, 15)
CONTRACT, SCHEMA, PIPELINE = "contracts/orders.odcs.yaml", "schemas/order.avsc", "pipelines/orders.yaml"


def example(root: Path, *edits):
    """Only its orders, and no fixtures."""
    for file in write_workspace(root):
        if file not in (CONTRACT, SCHEMA, PIPELINE):
            (root / file).unlink()
    return edited(root, *edits)


def edited(root, *edits):
    """An edit is (file, old, new). With no old text the new is appended, and with no new the file goes."""
    for file, old, new in edits:
        path = root / file
        text = path.read_text() if path.exists() else ""
        assert old in text, (file, old)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if new is None else path.write_text(text.replace(old, new, 1) if old else text + new)
    return root


def checked(folder, edits, shared=(), before=()):
    """`shared` edits are made to both sides, and `before` to the base alone."""
    base = example(folder / "base", *shared, *before)
    return check(Workspace(example(folder / "new", *shared, *edits)), base, today=TODAY)


def errors(report):
    return [one for one in report.findings if one.severity == "error"]


def c(old, new):
    return CONTRACT, old, new


def s(old, new):
    return SCHEMA, old, new


def p(new, old=""):
    return PIPELINE, old, new


def field(text):
    return s('{"name": "lat"', f'{text},\n    {{"name": "lat"')


def prop(text):
    return c("      - {name: lat,", f"      - {text}\n      - {{name: lat,")


def rule(sql):
    mine = f'{{id: mine, type: custom, engine: headrace, implementation: {{check: "{sql}"}}}}'
    return c("      - id: plaus", f"      - {mine}\n      - id: plaus")


def going(day):
    return prop(
        f"{{name: note, deprecated: true, customProperties: [{{property: removeAfter, value: {day}}}]}}"
    )


MINOR, MAJOR = c("version: 1.0.0", "version: 1.1.0"), c("version: 1.0.0", "version: 2.0.0")
NOTE = field('{"name": "note", "type": ["null", "string"], "default": null}')
COUNT, LONG = field('{"name": "count", "type": "int"}'), field('{"name": "count", "type": "long"}')
STRICT = c("status], toleratesUnknown: true", "status], toleratesUnknown: false")
FORWARD, TRANSITIVE = p("compatibility: FORWARD\n"), p("compatibility: BACKWARD_TRANSITIVE\n")
