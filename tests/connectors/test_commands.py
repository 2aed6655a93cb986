import json

import pytest
from click.testing import CliRunner

from headrace.cli.main import main
from headrace.connectors.runtime.task import ApiRetriesExhausted
from headrace.core.errors import Refused
from headrace.demo.files import write_workspace
from headrace.demo.partner import ORDERS, serve_partner
from headrace.governance.audit_log import AuditNotes
from tests.connectors.deployed import connect, events, fetch, pages, write_connector, write_file
from tests.connectors.loopback import Answer
from tests.events import event, write_stream


@pytest.fixture
def headrace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0):
        env = "test" if (tmp_path / "headrace.toml").exists() else "local"
        result = CliRunner().invoke(main, [*arguments, "--env", env], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return invoke


def test_connector_test_needs_no_stack_writes_nothing_and_masks_personal_fields(tmp_path, serve, headrace):
    write_stream(tmp_path, note="tags: [pii]")
    table = [event("a\x9b", note="secret"), event("b", -1, extra="secret"), event("c", 10**7), event("d")]
    write_connector(tmp_path, serve(pages(table)), "key: note\nbudget: {requests: 1, per: 1s}")
    files = sorted(tmp_path.rglob("*"))
    text, printed = (
        headrace("connector", "test", "api", status=1),
        headrace("connector", "test", "api", "--json", status=1),
    )
    items = json.loads(printed)["items"]
    assert [one["verdict"] for one in items] == ["accepted", "quarantined", "accepted"]
    assert (items[1]["violations"][0]["field"], items[2]["warnings"][0]["rule"]) == ("amount", "modest")
    assert "2 would be accepted and 1 quarantined. More pages follow" in text
    assert "Not in the schema: extra" in text
    assert "secret" not in text + printed
    assert "\x9b" not in text
    assert sorted(tmp_path.rglob("*")) == files


def test_connector_test_shows_items_as_they_would_be_sent_and_an_apis_words_as_text(
    tmp_path, serve, headrace
):
    write_stream(tmp_path)
    server = serve(
        lambda asked: Answer(b'{"rows": [{"id": "a", "amount": 1, "lat": 1.10000000000000000001}]}')
    )
    write_connector(tmp_path, server)
    assert '"lat":1.10000000000000000001' in headrace("connector", "test", "api")
    server.answer = lambda asked: Answer(b"no \x1b]0;title\x07", 400)
    assert "\x1b" not in headrace("connector", "test", "api", status=2)


@pytest.mark.parametrize("code", [200, 400])
def test_an_apis_error_reply_is_masked_where_items_are_personal(deployment, serve, headrace, caplog, code):
    write_stream(deployment.root, note="tags: [pii]")
    write_connector(
        deployment.root, serve(lambda asked: Answer(b'{"errors": ["no ada@planted.example"]}', code))
    )
    deployment.apply()
    with pytest.raises(Refused) as stopped:
        deployment.drain(only=["connectors"])
    said = [str(stopped.value), headrace("status"), headrace("connector", "test", "api", status=2)]
    assert all("***" in text and "planted" not in text + caplog.text for text in said)
    assert "planted" in headrace("connector", "test", "api", "--reveal", "--reason", "a fault", status=2)


def test_apply_names_each_fault_of_connector_files_and_leaves_others_topics_alone(
    deployment, serve, headrace
):
    write_stream(deployment.root)
    write_file(deployment.root, "a", "url: http://127.0.0.1:1/\nstream: event\n")
    write_file(deployment.root, "b", "stream: events\nurl: http://127.0.0.1:1/\nitem: rows\n")
    faults = headrace("apply", status=2)
    assert "connectors/a.yaml:2: there is no stream event; did you mean events?" in faults
    assert "connectors/b.yaml:3: unknown key item" in faults
    for name in "ab":
        write_connector(deployment.root, serve(None), name=name)
    assert f"would create topic {deployment.env.prefix}headrace.cursor.a" in headrace("apply", "--dry-run")
    theirs = deployment.create_topic("headrace.cursor.b", 1)
    assert f"{theirs} exists" in headrace("apply", status=2)
    assert not deployment.cluster.topics([f"{deployment.env.prefix}headrace.cursor.a"])


def test_status_shows_the_guarantee_and_gaps_until_a_reset(deployment, serve, headrace):
    table = events(9)
    connect(deployment, serve(lambda asked: Answer(status=503) if asked.query else pages(table)(asked)))
    with pytest.raises(ApiRetriesExhausted):
        fetch(deployment)
    assert "api is waiting: " in headrace("status")
    headrace("connector", "skip", "api", "--rest", "--reason", "gone for good")
    shown = headrace("connector", "status")
    assert "api is OPAQUE: " in shown
    assert "gone for good" in shown
    headrace("connector", "reset", "api")
    now = json.loads(headrace("connector", "status", "api", "--json"))["connectors"]["api"]
    assert (now["health"], now["items"], now["gaps"]) == ("unattended", 0, [])
    assert "did you mean api?" in headrace("connector", "reset", "apis", status=2)


def test_every_order_of_the_demos_misbehaving_api_is_accepted_once(deployment, headrace):
    write_workspace(deployment.root)
    with serve_partner(deployment.root) as partner:
        headrace("apply")
        deployment.drain()
    assert len(partner.faults) == 4
    assert deployment.outcome_counts("orders") == (ORDERS, ORDERS, 0, 0)


def test_connector_test_shows_wrong_paging(tmp_path, serve, headrace):
    write_stream(tmp_path)
    server = serve(lambda asked: {"rows": events(2)})
    write_connector(tmp_path, server)
    assert "note: the first reply has no next (its keys are rows)" in headrace("connector", "test", "api")
    write_file(tmp_path, "api", f"stream: events\nurl: {server.url}\nitems: rows\npaging: {{style: offset}}")
    assert "check paging.param" in headrace("connector", "test", "api", status=1)


def test_connector_test_reveals_only_once_that_is_in_the_audit(deployment, serve, headrace):
    deployment.stream(note="tags: [pii]")
    write_connector(deployment.root, serve(pages([event("a", note="secret")])))
    assert "say why" in headrace("connector", "test", "api", "--reveal", status=2)
    assert "secret" in headrace("connector", "test", "api", "--reveal", "--reason", "mapping")
    [told] = AuditNotes(deployment.cluster).events()
    assert (told.action, told.details) == ("reveal", {"command": "connector test", "reason": "mapping"})
