import pytest

from tests.edits import (
    CONTRACT,
    COUNT,
    MAJOR,
    MINOR,
    NOTE,
    PIPELINE,
    SCHEMA,
    TRANSITIVE,
    c,
    checked,
    errors,
    example,
    field,
    going,
    p,
    rule,
    s,
)


def test_a_check_that_cannot_be_ordered_is_both_tightened_and_loosened(tmp_path):
    report = checked(tmp_path, [rule("lat * 2 > lon"), MINOR], before=[rule("lat > lon")])
    assert {one.kind for one in errors(report)} == {"tightened", "loosened", "version"}


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        ("CASE WHEN lat > 1 THEN lon > 2 ELSE TRUE END", "case when LAT>1 then lon>2 else true end", set()),
        (
            "currency NOT IN ('A', 'B') AND lat IS NOT NULL",
            "NOT lat IS NULL and currency not in ('B','A')",
            set(),
        ),
        ("currency LIKE 'a%'", "currency LIKE 'A%'", {"tightened", "loosened"}),
        ("currency NOT LIKE 'a'", "currency LIKE 'a'", {"tightened", "loosened"}),
        ("lat - lon > 1", "lat - lon > 2", {"tightened"}),
    ],
)
def test_checks_are_compared_by_what_they_ask(tmp_path, before, after, kinds):
    report = checked(tmp_path, [rule(after), MINOR], before=[rule(before)])
    assert {one.kind for one in errors(report)} - {"version"} == kinds


def test_rules_are_free_to_change_while_a_stream_is_observed(tmp_path):
    unread = c("property: consumers", "property: others")
    report = checked(tmp_path, [c("minimum: 0", "maximum: 9"), MINOR], [unread, p("mode: observe\n")])
    assert (report.ok, report.risk) == (True, "low")


def test_spelling_alone_is_no_change_and_needs_no_version(tmp_path):
    edits = [
        rule("Currency in ('USD','EUR') AND lon+lat>0"),
        c("id: mine", "id: renamed"),
        c("One event", "An event"),
        s('"type": "string"}', '"type": {"type": "string"}, "doc": "Its id."}'),
        p("1d", "24h"),
    ]
    report = checked(tmp_path, edits, before=[rule("lat + lon > 0 and currency IN ('EUR', 'USD')")])
    assert (report.findings, report.changes, report.risk) == ((), (), None)


@pytest.mark.parametrize(
    ("version", "passes"),
    [("1.0.0", False), ("1.0.1", False), ("1.1.0", True), ("2.0.0", False), ("0.9.0", False)],
)
def test_a_safe_addition_takes_a_minor_version_and_no_ceremony(tmp_path, version, passes):
    report = checked(tmp_path, [NOTE, c("1.0.0", version)])
    assert [one.kind for one in errors(report)] == ([] if passes else ["version"])
    assert report.risk == ("low" if passes else "high")


def test_a_deprecated_field_goes_after_its_window_once_nobody_reads_it(tmp_path):
    deprecated, read = [NOTE, going("2027-01-14")], c("reads: [order_id, status,", "reads: [note,")
    assert errors(checked(tmp_path / "unread", [MINOR], before=deprecated)) == []
    report = checked(tmp_path / "read", [MINOR], before=[*deprecated, read])
    assert [one.consumers for one in errors(report) if one.kind == "removed"] == [("billing",)]


def test_a_transitive_level_needs_its_predecessor_kept_and_holds_to_every_kept_schema(tmp_path):
    first = (example(tmp_path / "first") / SCHEMA).read_text()
    kept = "schemas/kept/orders/1.0.0.avsc", "", first
    (unkept,) = errors(checked(tmp_path / "unkept", [NOTE, MINOR], [TRANSITIVE]))
    assert unkept.kind == "kept" and kept[0] in unkept.fix
    assert errors(checked(tmp_path / "kept", [NOTE, MINOR, kept], [TRANSITIVE])) == []

    older = "schemas/kept/orders/1.0.0-rc1.avsc", "", first.replace(*COUNT[1:])
    again = [field('{"name": "count", "type": ["null", "string"], "default": null}'), MINOR, kept]
    assert errors(checked(tmp_path / "plain", again, [older])) == []
    (clash,) = errors(checked(tmp_path / "transitive", again, [older, TRANSITIVE]))
    assert older[0] in clash.message


def second(tmp_path, retires="2027-06-30", *more):
    """The edits that put a version with a net amount beside the first."""
    first = example(tmp_path / f"first-{len(list(tmp_path.iterdir()))}")
    contract, schema = (
        (first / file).read_text().replace("total_amount", "net_amount") for file in (CONTRACT, SCHEMA)
    )
    previous = (
        f"previous: {{contract: {CONTRACT}, schema: {SCHEMA}, retires: {retires},\n"
        "  up: {net_amount: ROUND(total_amount / 1.19)}, down: {total_amount: ROUND(net_amount * 1.19)}}\n"
    )
    return [
        ("contracts/v2.odcs.yaml", "", contract.replace("1.0.0", "2.0.0").replace("included", "excluded")),
        ("schemas/v2.avsc", "", schema),
        p("contracts/v2.odcs.yaml", CONTRACT),
        p("schemas/v2.avsc", SCHEMA),
        *([p(previous)] if retires else []),
        *more,
    ]


def test_a_breaking_change_passes_only_as_a_new_major_version_beside_the_old(tmp_path):
    beside = checked(tmp_path / "beside", second(tmp_path))
    assert (errors(beside), beside.risk) == ([], "high")
    assert "version" in {one.kind for one in errors(checked(tmp_path / "instead", second(tmp_path, None)))}
    assert not checked(tmp_path / "in place", [c("included", "excluded"), MAJOR]).ok
    altered = checked(tmp_path / "altered", second(tmp_path, "2027-06-30", c("minimum: 0", "minimum: 1")))
    assert "tightened" in {one.kind for one in errors(altered)}


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ("2027-01-15", None, False),
        ("2027-01-14", None, True),
        ("2027-06-30", "2027-01-01", False),
        ("2027-06-30", "2027-12-31", True),
    ],
)
def test_the_old_version_stays_until_the_day_that_was_promised(tmp_path, before, after, passes):
    report = checked(tmp_path, second(tmp_path, after), before=second(tmp_path, before))
    assert [one.kind for one in errors(report)] == ([] if passes else ["retirement"])


def test_a_privacy_tag_cannot_be_shed_through_a_migration(tmp_path):
    shed = "contracts/v2.odcs.yaml", "tags: [pii]", "tags: []"
    (error,) = errors(checked(tmp_path, second(tmp_path, "2027-06-30", shed)))
    assert "customer_email" in error.message and "pii" in error.fix


def test_a_stream_with_declared_consumers_cannot_just_vanish(tmp_path):
    gone = PIPELINE, "", None
    (error,) = errors(checked(tmp_path / "read", [gone]))
    assert error.consumers == ("billing", "fulfilment")
    unread = checked(tmp_path / "unread", [gone], [c("property: consumers", "property: others")])
    assert (unread.ok, unread.risk) == (True, "high")


def limit(number):
    return p(f"rateLimits: [{{limit: {number}, window: 1m}}]\n")


def connector(more="", url="https://api.example/orders"):
    return (
        "connectors/shop.yaml",
        "",
        f"stream: orders\nurl: {url}\nheaders: {{X-Key: '${{UNSET_SECRET}}'}}\n{more}",
    )


def stream(more=""):
    return "pipelines/copy.yaml", "", f"contract: {CONTRACT}\nschema: {SCHEMA}\n{more}"


def join(more=""):
    return (
        "pipelines/near.yaml",
        "",
        f"join: {{left: orders, right: orders, radius: 1km, within: 1m{more}}}\n",
    )


@pytest.mark.parametrize(
    ("before", "after", "name", "risk"),
    [
        ([limit(10)], [limit(20)], "orders", "low"),
        ([limit(10)], [limit(5)], "orders", "high"),
        ([limit(10)], [], "orders", "high"),
        ([], [p("1h", "24h")], "orders", "high"),
        ([], [p("compatibility: FULL\n")], "orders", "low"),
        ([], [p("masked: true\n")], "orders", "high"),
        ([p("", "eventTime: event_time\n")], [], "orders", "high"),
        ([], [c("status: active", "status: retired")], "orders", "high"),
        ([], [stream()], "copy", "low"),
        ([], [stream("topics: {raw: orders.validated}")], "copy", "high"),
        ([], [join()], "near", "low"),
        ([join()], [join(", grace: 1m")], "near", "high"),
        ([], [connector()], "shop", "high"),
        ([connector()], [connector("interval: 5m")], "shop", "low"),
        ([connector()], [connector(url="https://other.example/")], "shop", "high"),
    ],
)
def test_changes_to_pipelines_limits_joins_and_connectors_get_a_risk(tmp_path, before, after, name, risk):
    report = checked(tmp_path, after, before=before)
    assert report.ok and [(one.name, one.risk) for one in report.changes] == [(name, risk)]


@pytest.mark.parametrize(("more", "files"), [("", ["connectors/shop.yaml"]), ("version: 1", [])])
def test_under_two_versions_a_connector_must_name_one(tmp_path, more, files):
    report = checked(tmp_path / "beside", second(tmp_path, "2027-06-30", connector(more)))
    assert [one.file for one in errors(report)] == files
