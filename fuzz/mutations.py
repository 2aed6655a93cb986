"""Mutations that keep the syntax whole, and so reach past the parser of JSON, YAML or SQL."""

import json
import re

from sqlglot.dialects.duckdb import DuckDB

_ODD = [
    *(None, True, 0, -1, 1, 39, 2**31, 2**63, 10**40, 10**400, 0.5, 1e-320, 1e308, [], {}, [[]], [None]),
    *("", " ", "*", "a.b", "a[]", "^a$", "\0", "é", "\ud800", "(", "{}", "${A}", "x" * 300, "NaN", "²"),
    *("1e999999999", "-1", "9999999w", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "Asia"),
]
_TOKEN = re.compile(r"'[^']*'|[\w.]+|[^\w\s(),]+|\S")
_FUNCTIONS = sorted(DuckDB.parser_class.FUNCTIONS)
_ODD_SQL = ["NULL", "''", "0", "-1", "1e999", "1e-999", "9" * 40, "'\\'", "'9999-12-31'", "[]", "*", "()"]


def _places(value):
    """Each container in the value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def of_json(seeds):
    """Drops a value, or puts an odd one or a part of some seed in its place or beside it."""
    parts = [
        (key, holder[key]) for seed in seeds if seed[:1] == b"{" for holder, key in _places(json.loads(seed))
    ]

    def mutate(data, random):
        try:
            root = [json.loads(data)]
            holder, key = random.choice(list(_places(root)))
        except (ValueError, RecursionError):
            return data
        name, part = random.choice(parts)
        match random.randrange(6):
            case 0 if holder is not root:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[str(name)] = part
            case 2:
                holder[key] = random.choice([value for other, value in parts if other == key] or [part])
            case 3:
                holder[key] = part
            case _:
                holder[key] = random.choice(_ODD)
        return json.dumps(root[0]).encode()

    return mutate


def of_sql(seeds):
    """Swaps a word for another, or for a whole seed."""
    texts = [seed.decode() for seed in seeds]
    words = [word for text in texts for word in _TOKEN.findall(text) if word not in "(),"]

    def mutate(data, random):
        tokens = _TOKEN.findall(data.decode(errors="replace"))
        if places := [at for at, token in enumerate(tokens) if token not in "(),"]:
            choices = random.choice([words, words, _FUNCTIONS, _ODD_SQL, [f"({random.choice(texts)})"]])
            tokens[random.choice(places)] = random.choice(choices)
        return " ".join(tokens).encode()

    return mutate
