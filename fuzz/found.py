"""Inputs that once broke a target, cut down to what matters. Each must now be refused."""

from fuzz.examples import as_json, record

FOUND = {
    "schema": as_json(
        {**record("Order"), "fields": [{"name": "s", "type": "string", "aliases": [["null"]]}]},
        {**record("Order"), "fields": [{"name": "s", "type": "string", "default": "\ud800"}]},
        *(record("Order", **{name: "string"}) for name in ("\ud800", "\0", '"')),
    ),
    "cursor": [
        *as_json({"version": 1, "query": "", "passes": 5, "since": 10**400}),
        b'{"version": 1, "query": "\xff"}',
        b'{"version": 1, "topic_id": "\xff"}',
    ],
    "sql": [b"ts(d, 1) = (clock < TIME())(n)"],
}
