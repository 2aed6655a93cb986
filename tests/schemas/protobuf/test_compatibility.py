"""Each case is a message of one pair of files, since compiling a file takes a process."""

import pytest

from headrace.schemas.protobuf.compatibility import file_incompatibilities, incompatibilities
from headrace.schemas.protobuf.compiler import compile_text

FITS, TOLERATED, REFUSED = "fits", "tolerated", "refused"
ENUM = "enum E { A = 0; B = 1; } E a = 1;"
ONEOF = "oneof o { string a = 1; string b = 2; }"
PROTO3 = [
    ("string a = 1;", "string a = 1; int32 b = 2;", FITS, FITS),
    ("string a = 1;", "string b = 1;", TOLERATED, TOLERATED),
    ("string a = 1;", "string a = 2;", TOLERATED, TOLERATED),
    ("int32 a = 1;", "int64 a = 1;", FITS, TOLERATED),
    ("int64 a = 1;", "uint64 a = 1;", TOLERATED, TOLERATED),
    ("int32 a = 1;", "sint32 a = 1;", REFUSED, REFUSED),
    ("fixed32 a = 1;", "fixed64 a = 1;", REFUSED, REFUSED),
    ("float a = 1;", "double a = 1;", REFUSED, REFUSED),
    ("string a = 1;", "bytes a = 1;", FITS, TOLERATED),
    ("int32 a = 1;", ENUM, FITS, FITS),
    (ENUM, "enum E { A = 0; C = 1; B = 2; } E a = 1;", TOLERATED, TOLERATED),
    ("int32 a = 1;", "optional int32 a = 1;", FITS, FITS),
    ("int32 a = 1;", "repeated int32 a = 1;", TOLERATED, TOLERATED),
    ("optional int32 a = 1;", "repeated int32 a = 1;", REFUSED, REFUSED),
    ("optional string a = 1;", "repeated string a = 1;", TOLERATED, TOLERATED),
    ("optional string a = 1;", "", FITS, FITS),
    ("map<string, int32> a = 1;", "map<string, string> a = 1;", REFUSED, REFUSED),
    ("map<string, int32> a = 1;", "", FITS, FITS),
    ("message M {} M a = 1;", "message M {} bytes a = 1;", REFUSED, REFUSED),
    ("message M {} message N {} M a = 1;", "message N {} message M {} N a = 1;", REFUSED, REFUSED),
    ("", "message M {}", FITS, REFUSED),
    ("message M { M m = 1; bool b = 2; }", "message M { M m = 1; string b = 2; }", REFUSED, REFUSED),
    ("string a = 1;", ONEOF, FITS, REFUSED),
    ("string a = 1; string b = 2;", ONEOF, REFUSED, FITS),
    ("oneof o { string a = 1; } optional string b = 2;", ONEOF, REFUSED, FITS),
    ("oneof o { string a = 1; }", ONEOF, FITS, REFUSED),
    (ONEOF, "", FITS, FITS),
    (ONEOF, ONEOF.replace(" o ", " renamed "), FITS, FITS),
]
PROTO2 = [
    ("", "required string a = 1;", REFUSED, REFUSED),
    ("optional int32 a = 1;", "required int32 a = 1;", REFUSED, REFUSED),
    ("optional string a = 1;", "required string a = 1;", FITS, FITS),
    ("optional int32 a = 1;", "oneof o { int32 a = 1; }", FITS, FITS),
]


def verdict(found):
    return FITS if not found else TOLERATED if all(one.tolerated for one in found) else REFUSED


@pytest.mark.slow
@pytest.mark.parametrize(("syntax", "cases"), [("proto3", PROTO3), ("proto2", PROTO2)])
def test_verdicts_in_both_directions(syntax, cases):
    old, new = (
        compile_text(
            f'syntax = "{syntax}";'
            + "".join(f"message C{n} {{ {case[side]} }}" for n, case in enumerate(cases))
        )
        for side in (0, 1)
    )

    def judged(reader, writer, name):
        return verdict(
            [
                one
                for one in file_incompatibilities(reader, writer)
                if name in (one.path.split(".")[0], one.written.removeprefix("the message ").split(".")[0])
            ]
        )

    assert [
        (*case[:2], judged(new, old, f"C{n}"), judged(old, new, f"C{n}")) for n, case in enumerate(cases)
    ] == cases


@pytest.mark.slow
def test_a_package_counts_in_the_file_and_not_in_an_import():
    def order(package, imported, kind):
        body = f"message O {{ repeated {imported}.M m = 1; }}"
        text = f'syntax = "proto3"; package {package}; import "m.proto"; {body}'
        money = f'syntax = "proto3"; package {imported}; message M {{ {kind} n = 1; }}'
        return compile_text(text, {"m.proto": money}).message_types_by_name["O"]

    assert incompatibilities(order("a", "y", "int32"), order("a", "x", "int32")) == []
    assert [
        one.reason("that", "this")
        for one in incompatibilities(order("b", "x", "string"), order("a", "x", "int32"))
    ] == [
        "that schema writes m[].n as `int32 n = 1`, which this one's `string n = 1` cannot read",
        "that schema has the package a, and this one has the package b",
    ]
