"""What a repair keeps of a message that was written under a schema with more fields."""

from headrace.schemas.protobuf.format import PROTOBUF
from tests.format_streams import message_classes

TEXT = """\
syntax = "proto3";
import "google/protobuf/timestamp.proto";
message Order {{
  int64 amount = 1; Item best = 2; repeated Item items = 3; map<string, Item> named = 4;
  google.protobuf.Timestamp at = 5; {more}
}}
message Item {{ int64 qty = 1; google.protobuf.Timestamp at = 2; {more} }}
"""
SCHEMA = PROTOBUF.parse(TEXT.format(more=""))
Order = message_classes(wider=TEXT.format(more="string more = 9;"))["Order"]


def repaired(original, **changed):
    written = Order(**changed).SerializeToString()
    return Order.FromString(PROTOBUF.repaired(SCHEMA, original.SerializeToString(), written, list(changed)))


def items(*pairs):
    return [{"qty": qty, "more": more} for qty, more in pairs]


def test_all_that_is_not_set_stays():
    rest = {"at": {"seconds": 1, "nanos": 1}, "items": items((1, "a")), "more": "b"}
    assert repaired(Order(amount=-1, **rest), amount=0) == Order(**rest)
    assert repaired(Order(best={"qty": 1}, **rest), best=None) == Order(**rest)


def test_a_replaced_message_keeps_its_unknown_fields_and_nanoseconds():
    before = {"qty": 1, "more": "a", "at": {"nanos": 1_001}}
    after = repaired(
        Order(best=before, named={"k": before, "gone": before}),
        named={"k": {"qty": 2, "at": {"nanos": 1_000}}},
    )
    assert after == Order(best=before, named={"k": before | {"qty": 2}})


def test_an_item_keeps_its_own_unknown_fields_and_never_gets_anothers():
    original = Order(items=items((1, "a"), (2, "b"), (3, "c")))
    for wanted in (
        [(1, "a"), (7, "b"), (3, "c")],
        [(3, "c"), (1, "a")],
        [(3, "c"), (8, "")],
        [(2, "b"), (1, "a"), (9, "c")],
    ):
        assert repaired(original, items=[{"qty": qty} for qty, _ in wanted]) == Order(items=items(*wanted))


def test_what_protobuf_cannot_hold_is_refused():
    assert PROTOBUF.repaired(SCHEMA, b"", b"\x0f", ["amount"]) is None
