import pytest

from tests.schemas.wire import default, from_json, record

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
