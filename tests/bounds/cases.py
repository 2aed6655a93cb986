"""The limits of docs/bounds.md.

A case is what reads the input, makers of input under the limit and past it, and words of the refusal.
"""

import gzip
import json
import os
from pathlib import Path

from fuzz.examples import record
from headrace.config.documents import read_document, read_toml
from headrace.connectors import Checkpoint, ItemIterator
from headrace.contracts.workspace import Workspace
from headrace.core.errors import Refused
from headrace.ops.quarantine.export import EditedFile
from headrace.schemas.avro.encoding import sized, varint
from tests.connectors.loopback import Answer, Loopback, in_turn
from tests.contracts.yaml_contracts import check, load
from tests.schemas.wire import array, decimal, enum, from_avro, from_json, parse

MIB = 2**20
#: In place of a file's text: far more bytes than the process has memory, and none of them on disk.
VAST = 2**34


def saved(text):
    path = Path("file")
    path.write_text("" if text is VAST else text)
    if text is VAST:
        os.truncate(path, VAST)
    return path


def yaml(text):
    read_document(Path(), saved(text).name)


def toml(text):
    read_toml(Path(), saved(text).name).finding(["last"], "a fault can be placed")


def avsc(schema):
    Workspace(Path()).schema(saved(json.dumps(schema) if isinstance(schema, dict) else schema).name)


def repairs(text):
    EditedFile(saved(text), type("Chooser", (), dict.fromkeys(["quarantine", "keys", "display"])))


def sql(text):
    load(check(text), parse(record("R", n="long", day={"type": "int", "logicalType": "date"})).columns)


def pattern(text):
    body = f"properties: [{{name: s, logicalType: string, logicalTypeOptions: {{pattern: '{text}'}}}}]"
    load(body, parse(record("R", s="string")).columns)


def value(read, **fields):
    def decode(data):
        for violations in read(record("R", **fields), [data]).violations.values():
            raise Refused(violations[0].message)

    return decode


def page(body):
    server = Loopback(in_turn(Answer(gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})))
    try:
        with ItemIterator(server.connector()) as items:
            assert items.next_page()
    finally:
        server.stop()


def nested(depth, inner="0", opening="[", closing="]"):
    return opening * depth + inner + closing * depth


def aliased(anchor, times):
    return f"a: &a {anchor}\nb: [{'*a,' * times}]"


def doubling(levels, inner="int"):
    """Each level uses the one beneath it twice."""
    schema = record("R0", a=inner)
    for level in range(levels):
        schema = record(f"R{level + 1}", a=schema, b=f"R{level}")
    return schema


def arrays(depth):
    return record("R", a=json.loads(nested(depth, '"int"', '{"type": "array", "items": ', "}")))


def wide(count, kind):
    return record("Item", **{f"f{n}": kind for n in range(count)})


def fixed(size):
    return record("R", a={"type": "fixed", "name": "F", "size": size})


def repair(text):
    return f'{{"id": "a", "value": {text}}}'


def rows(count, row=b"0"):
    return b'{"rows": [%b]}' % b",".join([row] * count)


def items(count, item=b"{}"):
    return b'{"a": [%b]}' % b",".join([item] * count)


def sized_by(read, make, under, over, words):
    return read, lambda: make(under), lambda: make(over), words


def file_size(read, text, largest, words):
    return read, lambda: text.ljust(largest), lambda: VAST, words


def symbols(count):
    return enum(*(f"S{n:06}" for n in range(count)))


def token(depth):
    return f'{{"version": 1, "query": "q", "token": {nested(depth)}}}'


CASES = {
    "repair size": file_size(repairs, repair("{}"), 256 * MIB, "larger than 256 MiB"),
    "YAML size": file_size(yaml, "a: 1 #", 4 * MIB, "larger than 4 MiB"),
    "YAML depth": sized_by(yaml, nested, 100, MIB, "100 levels"),
    "YAML values": (
        yaml,
        lambda: aliased(f"[{'1,' * 999}]", 198),
        lambda: "-\n" * (2 * MIB),
        "200,000 values",
    ),
    "YAML text": sized_by(yaml, lambda n: aliased("é" * 20_000, n), 798, 20_000, "16,000,000 characters"),
    "YAML integer": sized_by(yaml, lambda n: "0x".ljust(n, "f"), 1_000, 1_001, "1,000 digits"),
    "TOML size": file_size(
        toml, "".join(f"k{n} = 1\n" for n in range(5_000)) + "last = 1", MIB // 4, "256 KiB"
    ),
    "TOML keys": sized_by(toml, lambda n: "a." * n + "a = 1", 99, 100_000, "100 levels"),
    "TOML arrays": sized_by(toml, lambda n: f"a = {nested(n)}", 100, 100_000, "100 levels"),
    "TOML integer": sized_by(toml, lambda n: f"a = {'9' * n}", 1_000, 5_000, "too long"),
    "schema file": file_size(avsc, json.dumps(fixed(1)), 4 * MIB, "larger than 4 MiB"),
    "schema text": sized_by(parse, lambda n: fixed(1) | {"doc": "x" * n}, 4 * MIB - 200, 4 * MIB, "4 MiB"),
    "schema depth": sized_by(avsc, arrays, 99, 100, "100 levels"),
    "schema types": sized_by(avsc, doubling, 14, 90, "50,000 types"),
    "schema symbols": sized_by(avsc, lambda n: doubling(n, symbols(7_000)), 8, 14, "16,000,000 characters"),
    "schema paths": sized_by(
        avsc, lambda n: record("R", **{"a" * MIB: wide(n, "int")}), 12, 2_000, "16,000,000 characters"
    ),
    "fixed": sized_by(avsc, fixed, MIB, MIB + 1, "1,048,576"),
    "precision": sized_by(avsc, lambda n: record("R", a=decimal(n, 0)), 1_000, 10**9, "1 to 1000"),
    "Avro length": sized_by(
        value(from_avro, a="bytes"), lambda n: varint(n) + bytes(8 * MIB), 8 * MIB, 2**62, "past the end"
    ),
    "Avro items": sized_by(
        value(from_avro, a=array("null")), lambda n: varint(n) + b"\0", 1_003, 2**62, "more items"
    ),
    "Avro empty fields": sized_by(
        value(from_avro, a=array(wide(500, "null")), b="bytes"),
        lambda n: varint(n) + b"\0" + sized(bytes(n)),
        100,
        50_000,
        "more empty fields",
    ),
    "Avro decimal": sized_by(
        value(from_avro, a=decimal(1_000, 0)), lambda n: sized(b"\1" * n), 415, MIB, "more digits"
    ),
    "JSON depth": sized_by(
        value(from_json, a=["null", "int"]),
        lambda n: b'{"b": %b}' % nested(n).encode(),
        99,
        MIB,
        "100 levels",
    ),
    "JSON fields": sized_by(
        value(from_json, a=array(["null", wide(200, ["null", "int"])])),
        lambda n: items(n, b"null" if n <= 10_000 else b"{}"),
        10_000,
        300_000,
        "2,000,000 fields",
    ),
    "JSON exponent": sized_by(
        value(from_json, a=decimal(1_000, 0)), lambda n: b'{"a": 1e%d}' % n, 999, 10**15, "more digits"
    ),
    "SQL length": sized_by(sql, lambda n: "n >".ljust(n - 1) + "0", 20_000, 20_001, "20,000 characters"),
    "SQL depth": sized_by(sql, lambda n: nested(n, "n > 0", "(", ")"), 25, 9_000, "too deeply"),
    "SQL types": sized_by(sql, lambda n: nested(n, "day", "DATE(", ")") + " = day", 3, 30, "too deeply"),
    "SQL growth": sized_by(sql, lambda n: f"greatest({'n, ' * n}0) > 0", 30, 5_000, "too deeply"),
    "pattern length": sized_by(pattern, lambda n: "a" * n, 20_000, 20_001, "20,000 characters"),
    "pattern look-aheads": sized_by(pattern, lambda n: "^" + "(?=a)" * n, 50, 3_000, "50 look-aheads"),
    "pattern size": sized_by(pattern, lambda n: f"((a{{{n}}}){{{n}}}){{{n}}}", 10, 1_000, "too large"),
    "reply size": sized_by(page, lambda n: rows(1).ljust(n), 16 * MIB, 17 * MIB, "16,777,216 bytes"),
    "page items": sized_by(page, rows, MIB, MIB + 1, "1,048,576 items"),
    "reply depth": sized_by(page, lambda n: rows(1, nested(n).encode()), 100, MIB, "too deeply"),
    "checkpoint depth": sized_by(Checkpoint.loads, token, 100, MIB, "damaged"),
    "repair depth": sized_by(repairs, lambda n: repair(nested(n)), 100, 101, "100 levels"),
    "repair stack": sized_by(repairs, lambda n: repair(nested(n)), 100, MIB, "100 levels"),
    "repair number": sized_by(repairs, lambda n: repair("9" * n), 1_000, MIB, "too many digits"),
}
