"""Judges a batch against a contract's rules."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from headrace.contracts.contract import Contract
from headrace.contracts.odcs.properties import FrameField
from headrace.contracts.rules.rule import ARRIVED, Rule
from headrace.schemas.model.violations import Violation

_ROW = "#row"


class RuleViolations(NamedTuple):
    """By frame row, and only for rows that broke something: each broken rule once."""

    errors: dict[int, list[Violation]]
    warnings: dict[int, list[Violation]]


class RuleSet:
    """`columns` are those that the contract was loaded against. Safe to share between threads."""

    def __init__(self, contract: Contract, columns: pl.Schema) -> None:
        groups: dict[str, list[Rule]] = {}
        for rule in contract.rules:
            groups.setdefault(rule.field.scope.path if rule.field.scope else "", []).append(rule)
        self._scopes = [_ScopedRules(rules, columns) for rules in groups.values()]

    def validate(self, frame: pl.DataFrame) -> RuleViolations:
        """A row's verdict depends on that row alone, and no value raises.

        Beside the records, the frame needs the column ARRIVED if the contract has a rule on arrival.
        """
        judged = RuleViolations({}, {})
        if frame.height:
            frame = frame.with_row_index(_ROW)
            for scope in self._scopes:
                scope.validate(frame, judged)
        return judged


class _ScopedRules:
    """The rules that read one frame: the batch, or the elements of one array or map."""

    def __init__(self, rules: Sequence[Rule], columns: pl.Schema) -> None:
        self._rules = rules
        self._flags = [rule.broken.alias(str(index)) for index, rule in enumerate(rules)]
        self._descent = list(_descent(rules[0].field.scope))
        read = {
            name for rule in rules for part in (rule.broken, rule.message) for name in part.meta.root_names()
        }
        self._carried = [_ROW, *(name for name in (*columns, ARRIVED) if name in read)]

    def validate(self, frame: pl.DataFrame, judged: RuleViolations) -> None:
        for holder in self._descent:
            frame = frame.select(*self._carried, holder.column.alias(holder.slot))
            frame = frame.explode(holder.slot, empty_as_null=False, keep_nulls=False)
        if not frame.height:
            return
        for rule, broken in zip(self._rules, frame.select(_ROW, *self._flags).get_columns()[1:], strict=True):
            if broken.any():
                found = judged.errors if rule.severity == "error" else judged.warnings
                for row, violation in self._violations(rule, frame, broken):
                    found.setdefault(row, []).append(violation)

    def _violations(
        self, rule: Rule, frame: pl.DataFrame, broken: pl.Series
    ) -> Iterator[tuple[int, Violation]]:
        """One for each record, which speaks of its first element that broke the rule."""
        frame = frame[[_ROW, *set(rule.message.meta.root_names())]].filter(broken)
        if self._descent:
            frame = frame.filter(frame[_ROW].is_first_distinct())
        rows, messages = (
            part.to_list() for part in frame.select(_ROW, rule.message.alias("#message")).get_columns()
        )
        violations = {text: Violation(rule.name, rule.field.path, text) for text in set(messages)}
        return zip(rows, map(violations.__getitem__, messages), strict=True)


def _descent(holder: FrameField | None) -> Iterator[FrameField]:
    """The arrays and maps to open, outermost first."""
    if holder is not None:
        yield from _descent(holder.scope)
        yield holder
