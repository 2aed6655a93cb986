from decimal import Decimal

import polars as pl
import pytest

from tests.schemas.wire import default, from_json, record

CLEAN = "id,totalAmount,note\n007,12.50,NA\n35E876,3,\n"
RECORDS = [
    {"id": "007", "totalAmount": Decimal("12.50"), "note": "NA"},
    {"id": "35E876", "totalAmount": 3, "note": None},
]
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=^\n" + CLEAN.replace(",", "^"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "header words": CLEAN.replace("id,totalAmount", "ID ,Total Amount"),
    "wrapped header": CLEAN.replace("totalAmount", '"Total\nAmount"'),
    "spaces": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "titles": "Orders, January\nNote,draft,\nRows:,2,\n\n" + CLEAN.replace("note", "Note"),
    "joined files": CLEAN.replace("35E", "\ufeffID,totalAmount,note\n35E"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows only": "id,totalAmount,note\n007,12.50,NA,\n35E876,3,,\n",
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_records_however_it_was_saved(reader, form):
    columns = {"id": pl.String, "totalAmount": pl.Decimal(10, 2), "note": pl.String}
    assert reader.records(SAVED[form], columns=columns) == RECORDS


def test_a_row_has_the_line_where_it_starts(reader):
    rows = reader.rows('Orders\n\nid,totalAmount,note\na,1,"x\r\ny"\n\nb,2,' + "z" * 300_000)
    assert [row.line for row in rows] == [4, 7]
    assert rows[0].value == b'{"id":"a","totalAmount":1,"note":"x\\r\\ny"}'


def test_the_user_hears_of_titles_and_of_columns_on_one_side_only(reader):
    records = reader.records("January\nid,totalAmount,Shop,Shop\na,oops,01,02\n")
    assert records == [{"id": "a", "totalAmount": "oops", "Shop": "01", "Shop#4": "02"}]
    for notice, word in zip(reader.notices, ["'January'", "'oops'", "'Shop'", "'placed'"], strict=True):
        assert word in notice


def test_nested_fields_come_from_dotted_headers_and_json_cells(reader):
    records = reader.records(
        'id,totalAmount,Customer.Email,customer age,items\na,1,e,7,"[{""id"":""x""}]"\nb,1,,,[oops\n'
    )
    assert [(record["customer"], record["items"]) for record in records] == [
        ({"email": "e", "age": 7}, [{"id": "x"}]),
        (None, "[oops"),
    ]


@pytest.mark.parametrize("row", ["b,2", "b,2,x,y", "b,2,000,", 'b,2,"5" nail', "Total,4,"])
def test_a_row_whose_cells_are_in_doubt_keeps_its_text_and_is_no_object(reader, row):
    *sound, (_, _, text) = reader.records(f"id,totalAmount,note\na,1,\nc,3,x\n{row}\n")
    assert [record["id"] for record in sound] == ["a", "c"]
    assert text == row


def test_rows_after_a_stray_quote_are_still_read(reader):
    rows = reader.rows('id,totalAmount\n"a"b,1\nc,2\n')
    assert rows[1] == (3, b'{"id":"c","totalAmount":2}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1\nb,2\n", ":1: found no header"),
        ("id,note\na,x\n", ":1: no column for 'totalAmount'"),
        ("id,totalAmount,total_amount\n", "'totalAmount' and 'total_amount' are both"),
        ("id,totalAmount,customer,customer.age\n", "both for the field 'customer'"),
        ('id,totalAmount\na,1\n"b,2\n', ":3: a quote is never closed"),
        ('id,totalAmount\na,1\n"b,2\nc,3\n"d",4\n', ":3: a quote is never closed"),
        ("id,totalAmount\na,1\ntotalAmount,id\n2,3\n", ":3: a second header"),
        ("a,1\nid,totalAmount\nz,2\n", ":1: this looks like data"),
    ],
)
def test_an_ambiguous_table_is_refused_before_its_first_row(reader, text, message):
    assert message in reader.refusal(text)


def test_fields_with_like_names_need_their_exact_headers(reader):
    schema = {"columns": {"a_b": pl.Int32, "aB": pl.Int32}, "required": ()}
    assert reader.records("aB,a_b\n1,2\n", **schema) == [{"aB": 1, "a_b": 2}]
    assert "could be any of 'a_b', 'aB'" in reader.refusal("A B\n1\n", **schema)


def test_an_unusual_separator_can_be_named(reader):
    assert reader.records("id~totalAmount\na~1\n", separator="~") == [{"id": "a", "totalAmount": 1}]


#: Any JSON object would pass it.
LENIENT = record(id=default("string", ""))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("secret", "1 cell, the header has 3"),
        ("secret,2,x,y", "4 cells, the header has 3"),
        ('secret,2,"5" nail', "text follows a closing quote"),
        ("Total,4,", "the last row looks like totals"),
    ],
)
def test_a_bad_row_is_refused_with_its_reason_and_without_its_text(reader, row, reason):
    last = reader.rows(f"id,totalAmount,note\na,1,\nc,3,x\n{row}\n")[-1]
    decoded = from_json(LENIENT, [last.value])
    assert decoded.violations == {0: [("json", "", f"the record is a bad CSV row: {reason}")]}
    assert (decoded.encoded, len(decoded.frame)) == ({}, 0)


@pytest.mark.parametrize(
    "value",
    [
        ["secret", "text"],
        ["secret", "text follows a closing quote", "text"],
        ["headrace.bad-row.v1", "secret", "text"],
        ["headrace.bad-row.v1", "2 cells, the header has 3 secret", "text"],
        ["headrace.bad-row.v1", ["secret"], "text"],
    ],
)
def test_no_other_list_puts_its_text_in_a_message(value):
    [violation] = from_json(LENIENT, [value]).violations[0]
    assert violation.message == "the record is JSON, but not an object"
