"""Computes the repeated parts of expressions once.

Each step of a compiled check repeats its operands, and Polars shares only the innermost of them.
"""

import io
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import polars as pl

#: By kind of node in Polars' JSON: where its operands are. Any other node is left whole.
_OPERANDS: dict[str, list[Any]] = {"Function": ["input"], "Cast": ["expr"], "BinaryExpr": ["left", "right"]}
_OPERANDS |= {"Ternary": ["predicate", "truthy", "falsy"], "Alias": [0]}


def shared(expressions: Sequence[pl.Expr]) -> tuple[list[list[pl.Expr]], list[pl.Expr]]:
    """Columns to add, step by step, and the expressions that then read them. All must go row by row."""
    uses, depths, steps, names = Counter[str](), Counter[str](), defaultdict(list), dict[str, str]()

    def count(node: Any) -> None:
        uses[text := json.dumps(node)] += 1
        if uses[text] == 1:
            _with_operands(node, count)

    def rewritten(node: Any) -> Any:
        if (text := json.dumps(node)) not in names:
            part = _with_operands(node, rewritten)
            if uses[text] == 1 or "Column" in node or not (read := _parsed(part).meta.root_names()):
                return part
            name = names[text] = f"#shared{len(names)}"
            depths[name] = 1 + max(map(depths.__getitem__, read))
            steps[depths[name]].append(_parsed(part).alias(name))
        return {"Column": names[text]}

    trees = {}
    for index, one in enumerate(expressions):
        with suppress(pl.exceptions.PolarsError, RecursionError):  # It calls Python, or is very deep.
            # JSON has no infinity, so what is read back may be another expression.
            if _parsed(tree := json.loads(one.meta.serialize(format="json"))).meta.eq(one):
                count(tree)
                trees[index] = tree
    final = [_parsed(rewritten(trees[at])) if at in trees else one for at, one in enumerate(expressions)]
    return list(steps.values()), final


def _with_operands(node: Any, change: Callable[[Any], Any]) -> Any:
    if (kind := next(iter(node))) not in _OPERANDS:
        return node
    body = node[kind].copy()
    for key in _OPERANDS[kind]:
        body[key] = list(map(change, body[key])) if key == "input" else change(body[key])
    return {kind: body}


def _parsed(node: Any) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")
