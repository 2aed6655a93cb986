import re
import runpy
from pathlib import Path
from typing import get_args

import pytest

from headrace.config.documents import Section, parse_document
from headrace.connectors import Api, Connector, Guarantee, Reader, guarantee, parse_connector
from headrace.core.errors import InvalidFiles
from tests.connectors.loopback import in_turn, one_pass, rows

MANUAL = (Path(__file__).parents[3] / "docs/connectors.md").read_text()
START = "stream: s\nurl: http://127.0.0.1/rows\n"


def parse(text):
    return parse_connector(parse_document(text, "c.yaml"))


def keys_of(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
        key = prefix + (field.alias or name)
        yield from keys_of(sections[0], f"{key}.") if sections else [key]


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (START + "pagin: {}", "3: unknown key pagin; did you mean paging?"),
        (
            START + "paging:\n  style: token\n  hasMor: x",
            "5: unknown key paging.hasMor; did you mean hasMore?",
        ),
        (START + "paging: {style: token, path: next}", "3: paging: token needs param"),
        (START + "paging: {style: token, param: p}", "3: paging: token needs either path or header"),
        (START + "paging: {style: link_header, in: query}", "3: paging: link_header does not take in"),
        (START + "id: [a, b]\npaging: {style: last_id, param: p}", "4: paging.param must name one parameter"),
        (START + "paging:\n  style: offset\n  in: body", "5: paging.in: a GET has no body"),
        (START + "items: a..b", "3: items: 'a..b' is not a path"),
        (START + "fields: {a: 5}", "3: fields: a must be a path"),
        (START + "auth:\n  type: bearer\n  token: hunter2", "5: auth.token: a secret does not belong"),
        (START + "auth: {type: basic, username: hunter2}", "3: auth: a secret does not belong"),
        (START + "incremental:\n  field: t\n  start: May", "5: incremental.start: is not a time"),
        (START + "incremental:\n  field: t\n  lookBack: 5", "5: incremental.lookBack: 5 is not a length"),
        (
            START + "incremental: {field: t, timeFormat: '%H'}",
            "3: incremental.timeFormat: must hold a whole date",
        ),
        (START + "python: a:b", "3: give either url or python"),
        ("stream: s\npython: a:b\nitemsOptional: true", "3: itemsOptional goes with url"),
        ("stream: s\nurl: example.com/rows", "2: url: must be an address"),
        ("stream: s\nurl: http://me:hunter2@example.com", "2: url: must not hold a name and password"),
        (START + "method: POST\npaging: {style: offset, param: 'page[at]'}", "4: paging.param: in a body"),
        (
            START + "headers: {Authorization: Bearer $TOK}",
            "3: headers.Authorization: a variable needs braces",
        ),
        (
            START + "auth: {type: bearer, token: $TOK}",
            '3: auth.token: a variable needs braces; write "${TOK}"',
        ),
        (START + "auth: {type: bearer, token: ${TOK}}", "3: not valid YAML: inside braces or brackets"),
        ("", "1: the file must be a mapping"),
    ],
)
def test_a_fault_is_reported_by_file_and_line_without_its_secret(text, finding):
    with pytest.raises(InvalidFiles) as caught:
        parse(text)
    assert str(caught.value).startswith(f"c.yaml:{finding}")
    assert "hunter2" not in str(caught.value)


def test_the_manual_lists_exactly_the_keys_of_the_model():
    tables = re.findall(r"^\| Key \|.*\n((?:\|.*\n)+)", MANUAL, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    assert sorted(re.findall(r"`(.+?)`", "".join(cells))) == sorted(keys_of(Connector))


def test_the_manuals_files_are_valid_and_its_guarantees_are_the_codes():
    assert [parse(text).stream for text in re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)] == [
        "quakes",
        "orders",
    ]
    for each in Guarantee:
        assert re.search(rf"\| `{each.name}` \|.*\| {re.escape(each.value)} \|", MANUAL)


def test_the_manuals_first_file_and_program_read_everything_once(serve, tmp_path, monkeypatch, capsys):
    server = serve(in_turn({"rows": rows(1), "next_url": "?page=2"}, {"rows": rows(2), "next_url": None}))
    file, program = (re.search(rf"```{kind}\n(.*?)```", MANUAL, re.DOTALL)[1] for kind in ("yaml", "python"))
    monkeypatch.chdir(tmp_path)
    Path("connectors").mkdir()
    Path("connectors/quakes.yaml").write_text(file.replace("http://127.0.0.1:8001", server.url))
    Path("program.py").write_text(program)
    for _ in range(2):
        runpy.run_path("program.py")
    assert capsys.readouterr().out == "{'id': 1}\n{'id': 2}\n"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", Guarantee.SINGLE),
        ("paging: {style: page_number}", Guarantee.POSITIONAL),
        ("paging: {style: offset}\nsnapshot: {path: pit, param: pit}", Guarantee.SNAPSHOT),
        ("paging: {style: last_id, param: after}", Guarantee.KEYSET),
        ("paging: {style: link_header}", Guarantee.OPAQUE),
    ],
)
def test_the_guarantee_follows_from_the_paging(keys, expected):
    assert guarantee(parse(START + keys)) is expected


def test_links_that_count_pages_allow_no_more_than_page_numbers(serve):
    server = serve(in_turn({"rows": rows(1), "next": "?page=2"}))
    connector = server.connector(paging={"style": "next_url", "path": "next"})
    with Reader(Api(connector)) as reader:
        assert guarantee(connector, reader.read(items=1, wait=30).cursor) is Guarantee.POSITIONAL


def test_a_query_and_headers_are_sent_as_typed(serve):
    server = serve(in_turn([]))
    one_pass(Api(parse(f"stream: s\nurl: {server.url}\nquery: {{z: 010, v: [1.10]}}\nheaders: {{V: 2.0e1}}")))
    assert (server.asked[0].target, server.asked[0].headers["V"]) == ("/?z=010&v=1.10", "2.0e1")
