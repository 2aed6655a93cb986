"""For the dedupe stage: the state that each home key is in, and whether a record may move it on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from headrace.contracts.home_key import key_of
from headrace.contracts.rules.rule import Transitions, brief
from headrace.contracts.stream import Stream
from headrace.core.kernels import Bytes, Int64s, Table, brief_kernel, subroutine
from headrace.pipelines.gate.batch import DUPLICATE, QUARANTINED, Admit, GateBatch
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.pipelines.state.entries import Entries, key_array
from headrace.schemas.debezium.records import CREATE, READ, UPDATE, ChangeBatch
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.columns import BINARY
from headrace.schemas.model.violations import Violation

# No UTF-8 text holds this byte, so it separates a home key from the field's path.
_STATE = b"\xfd"
#: For a key and rule. The first two are stored: an arrival time, and the code of a state, or 0 for none.
_SINCE, _CODE, _CHANGED = range(3)
#: For a rule: its lifetime; and whether the record at which the kernel stopped broke it, from what state.
_LIFETIME, _BROKEN, _BEFORE = range(3)
#: For a record, followed by its code under each rule; and for a change event, by those of its `before`.
_KEY, _TIME, _KIND, _CODES = range(4)
#: The kind of a record that is no change event.
_PLAIN = -1
#: What the kernel does with a record: nothing; make its moves if they are legal; stop; make them anyway.
_SKIP, _CHECK, _ASK, _MAKE = range(4)


def transitions_of(batch: GateBatch) -> list["BatchTransitions"]:
    """Of two major versions' rules over the types, the current one counts: they would share one state."""
    found = [
        _over_field(batch, own, decoded, rule)
        for version in batch.versions
        for own, decoded in version.types
        for rule in own.contract.transitions
        if not rule.is_over_types
    ]
    rules = (rule for one in batch.versions for rule in one.stream.contract.transitions if rule.is_over_types)
    if rule := next(rules, None):
        found.append(over_types := BatchTransitions(batch, rule, rule.path.encode(), personal=False))
        for own, decoded in batch.versions[0].types:
            over_types.codes[decoded.rows] = _code(own.type_name) if own.type_name in rule.states else 0
    return found


def _over_field(
    batch: GateBatch, own: Stream, decoded: DecodedBatch, rule: Transitions
) -> "BatchTransitions":
    subject, personal = batch.manifest.keys.state_prefix(own) + rule.path.encode(), own.contract.personal
    found = BatchTransitions(
        batch, replace(rule, name=own.rule_name(rule.name)), subject, rule.path in personal
    )
    found.codes[decoded.rows] = _codes(decoded.columns([rule.path]), rule.path)
    if isinstance(decoded, ChangeBatch):
        found.earlier[decoded.rows] = _codes(decoded.before([rule.path]), rule.path)
    return found


def _codes(frame: pl.DataFrame, path: str) -> Int64s:
    states = key_of(frame, [path]).cast(pl.String).to_arrow().dictionary_encode()
    codes = np.array([*map(_code, states.dictionary.to_pylist()), 0])
    return np.asarray(codes[states.indices.fill_null(-1)])


class BatchTransitions:
    """One rule over one batch, whose verdicts get its violations. A key's state is kept by `subject`."""

    def __init__(self, batch: GateBatch, rule: Transitions, subject: bytes, personal: bool) -> None:
        self.batch, self.rule, self.subject, self._personal = batch, rule, subject, personal
        self._names = {_code(state): brief(state) for state in rule.states}
        moves = [*((0, _code(one)) for one in rule.first), *(tuple(map(_code, one)) for one in rule.moves)]
        self.allowed = np.array(moves, np.int64).reshape(-1, 2).T
        #: By position: the code of the record's state, and of that in `before`. A null has 0, and is no move.
        self.codes, self.earlier = np.zeros((2, len(batch)), np.int64)

    def report(self, position: int, before: int) -> bool:
        """Marks an illegal move. True if the record passes all the same."""
        unnamed, rule = "a state that the rule does not name", self.rule
        old, new = self._names.get(before, unnamed), self._names.get(self.codes.item(position), unnamed)
        if self._personal:
            message = "the move is not allowed" if before else "the value may not come first"
        elif before:
            message = f"the move from {old} to {new} is not allowed"
        else:
            message = f"{new} may not come first, and no earlier state of this key is remembered"
        if rule.severity == "error":
            return self.batch.verdicts.break_rules(position, [Violation(rule.name, rule.path, message)])
        self.batch.verdicts.warnings.append(position, [Violation(rule.name, rule.path, message)])
        return True


class SlotChecks:
    """Puts one slot's new records to the transitions and then to `admit`, in order, by index in `positions`.

    A record makes its moves under all rules, or is rejected and makes none.
    """

    def __init__(
        self,
        batch: GateBatch,
        rules: Sequence[BatchTransitions],
        positions: NDArray[np.intp],
        owners: Sequence[bytes],
        state: StateTransaction,
        admit: Admit | None,
        kinds: Int64s | None = None,
    ) -> None:
        """`kinds` are those of change events."""
        self._batch, self._rules, self._positions, self._state = batch, rules, positions, state
        self._admit, self._next, self._actions = admit, 0, np.full(len(positions), _SKIP, np.uint8)
        self._asked = admit.doubtful[positions] if admit else np.zeros(len(positions), bool)
        self._needed = bool(rules) or self._asked.any()
        if not self._needed:
            return
        homes = pa.array(owners, BINARY).dictionary_encode()
        distinct = pl.Series(homes.dictionary)
        names = ((distinct + pl.Series([_STATE + one.subject])).to_list() for one in rules)
        self._keys = list(map(state_key, chain.from_iterable(names)))
        stored = b"".join(map(state.read(self._keys).get, self._keys, repeat(bytes(16))))
        #: A row for each rule and key.
        self._current = np.zeros((len(self._keys), 3), np.int64)
        self._current[:, :_CHANGED] = np.frombuffer(stored, "<i8").reshape(-1, 2)
        codes = [one.codes[positions] for one in rules]
        codes += [] if kinds is None else [one.earlier[positions] for one in rules]
        kinds = np.full(len(positions), _PLAIN) if kinds is None else kinds
        self._records = np.column_stack([homes.indices, batch.window_times[positions], kinds, *codes])
        self._checks = np.array([(one.rule.lifetime_ms, 0, 0) for one in rules], np.int64).reshape(-1, 3)
        moves = (_move(one.allowed[0], one.allowed[1], at) for at, one in enumerate(rules))
        self._allowed = np.sort(np.concatenate([np.empty(0, np.int64), *moves]))

    def queue(self, indices: NDArray[np.bool_]) -> None:
        """For records that repeat no other. A kernel takes each in its turn."""
        self._actions[indices] = _CHECK + self._asked[indices]

    def accept(self, index: int) -> bool:
        """Takes this record, after the queued ones before it."""
        if not self._needed:
            return True
        self._actions[index] = _CHECK + self._asked.item(index)
        self._take(index + 1)
        return bool(self._actions[index])

    def until(self, stop: int) -> int:
        """Takes the queued records before `stop`, but ends at one that is rejected. Gives where it ended.

        The record at `stop` is no longer queued.
        """
        self._actions[stop : stop + 1] = _SKIP
        return self._take(stop, while_passing=True) if self._needed else stop

    def finish(self) -> None:
        """Takes the queued records that are left, and stores the keys' states."""
        if self._needed:
            self._take(len(self._positions))
            changed = self._current[:, _CHANGED] > 0
            keys, values = key_array(self._keys)[changed], self._current[changed, :_CHANGED]
            self._state.insert(Entries.of_rows(keys, values))

    def _take(self, stop: int, while_passing: bool = False) -> int:
        tables = self._records, self._actions, self._allowed, self._checks, self._current
        while (index := _make_moves(*tables, self._next, stop)) < stop:
            position, passes = self._positions.item(index), True
            for rule, (_, broken, before) in zip(self._rules, self._checks.tolist(), strict=True):
                passes &= not broken or rule.report(position, before)
            if passes and self._admit and self._asked[index]:
                passes = self._admit.ask(position)
            if not passes and self._batch.verdicts.outcomes[position] != DUPLICATE:
                # Its violations may be in the canary's verdicts.
                self._batch.verdicts.outcomes[position] = QUARANTINED
            self._actions[index], self._next = _MAKE if passes else _SKIP, index
            if while_passing and not passes:
                return index
        self._next = stop
        return stop


@subroutine
def _move(before: Any, after: Any, rule: int) -> Any:
    """One number for a move under a rule. Codes are hashes, so it is as unlikely to collide as they are."""
    return before * 0x2545F4914F6CDD1D + after + rule


@brief_kernel
def _make_moves(
    records: Table, actions: Bytes, allowed: Int64s, checks: Table, current: Table, start: int, stop: int
) -> int:
    """Gives the index of the first record that it must leave to the caller, or `stop`.

    A create or a delete forgets its row's state. A snapshot may find a row in any state, and so may an update
    whose earlier state is not known. An update that keeps the state makes no move.
    """
    keys = len(current) // max(1, len(checks))
    for index in range(start, stop):
        if actions[index] == _SKIP:
            continue
        key, time, legal = records[index, _KEY], records[index, _TIME], actions[index] == _CHECK
        kind = records[index, _KIND]
        forgets = kind == CREATE or kind > READ
        for rule in range(len(checks)):
            own, after = current[rule * keys + key], records[index, _CODES + rule]
            before = own[_CODE] if time - own[_SINCE] <= checks[rule, _LIFETIME] and not forgets else 0
            if kind == UPDATE and not before:
                before = records[index, _CODES + len(checks) + rule]
            move = _move(before, after, rule)
            free = after == 0 or kind == READ or (kind == UPDATE and before in (0, after))
            broken = not free and allowed[min(np.searchsorted(allowed, move), len(allowed) - 1)] != move
            checks[rule, _BROKEN], checks[rule, _BEFORE], legal = broken, before, legal and not broken
        if not (legal or actions[index] == _MAKE):
            return index
        for rule in range(len(checks)):
            own, after = current[rule * keys + key], records[index, _CODES + rule]
            if after or forgets:
                own[_SINCE] = max(time, own[_SINCE]) if own[_CODE] else time
                own[_CODE], own[_CHANGED] = after, 1
    return stop


def _code(state: str) -> int:
    return int.from_bytes(xxh3_64_digest(state.encode()), "little", signed=True)
