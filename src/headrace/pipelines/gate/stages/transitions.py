"""For the dedupe stage: the state that each home key is in, and whether a record may move it on."""

from collections.abc import Sequence
from struct import Struct

import numpy as np
import polars as pl
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from headrace.contracts.home_key import key_of
from headrace.contracts.rules.rule import Transitions, brief
from headrace.pipelines.gate.batch import GateBatch, VersionRecords
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.schemas.model.violations import Violation

#: What is stored for a key and rule: the arrival time, and a hash of the state.
_STORED = Struct("<q8s")
# No UTF-8 text holds this byte, so it separates a home key from the field's path.
_STATE = b"\xfd"


def transitions_of(batch: GateBatch) -> list["BatchTransitions"]:
    rules = ((version, rule) for version in batch.versions for rule in version.stream.contract.transitions)
    return [BatchTransitions(batch, version, rule) for version, rule in rules]


class BatchTransitions:
    """One rule over one batch, whose verdicts get its violations."""

    def __init__(self, batch: GateBatch, version: VersionRecords, rule: Transitions) -> None:
        self.batch, self.rule, self._personal = batch, rule, rule.path in version.stream.contract.personal
        self._names = {_code(state): brief(state) for state in rule.states}
        #: A key with no state comes from None.
        self.allowed: set[tuple[bytes | None, bytes]] = {(None, _code(state)) for state in rule.first}
        self.allowed |= {(_code(before), _code(after)) for before, after in rule.moves}
        states = key_of(version.decoded.columns([rule.path]), [rule.path]).cast(pl.String).to_list()
        codes = {state: _code(state) for state in set(states) - {None}}
        #: By position: the hash of the record's state, or None.
        self.codes = np.full(len(batch), None, dtype=object)
        self.codes[version.decoded.rows] = np.array(list(map(codes.get, states)), dtype=object)

    def violation(self, before: bytes | None, after: bytes) -> Violation:
        unnamed = "a state that the rule does not name"
        old, new = self._names.get(before or b"", unnamed), self._names.get(after, unnamed)
        if self._personal:
            message = "the move is not allowed" if before else "the value may not come first"
        elif before:
            message = f"the move from {old} to {new} is not allowed"
        else:
            message = f"{new} may not come first, and no earlier state of this key is remembered"
        return Violation(self.rule.name, self.rule.path, message)


class SlotTransitions:
    """One rule over one slot's records. Take them in order, by their index in `positions`."""

    def __init__(
        self,
        of: BatchTransitions,
        positions: NDArray[np.intp],
        owners: Sequence[bytes],
        state: StateTransaction,
    ) -> None:
        self._of, self._changes, suffix = of, state.changes, _STATE + of.rule.path.encode()
        self._times: list[int] = of.batch.window_times[positions].tolist()
        self._codes: list[bytes | None] = of.codes[positions].tolist()
        self._keys = [state_key(owner + suffix) for owner in owners]
        self._current = {key: _STORED.unpack(value) for key, value in state.read(self._keys).items()}

    def allows(self, index: int, position: int) -> bool:
        """Reports any violation. A null is no transition. A state expires by arrival times alone."""
        of, after = self._of, self._codes[index]
        if after is None:
            return True
        since, before = self._current.get(self._keys[index], (0, None))
        if self._times[index] - since > of.rule.lifetime_ms:
            before = None
        if (before, after) in of.allowed:
            return True
        if of.rule.severity == "error":
            return of.batch.verdicts.break_rules(position, [of.violation(before, after)])
        of.batch.verdicts.warnings.append(position, [of.violation(before, after)])
        return True

    def make(self, index: int) -> None:
        if (after := self._codes[index]) is not None:
            key, time = self._keys[index], self._times[index]
            if (old := self._current.get(key)) and old[0] > time:
                time = old[0]
            self._current[key] = time, after
            self._changes[key] = _STORED.pack(time, after)


def _code(state: str) -> bytes:
    return xxh3_64_digest(state.encode())
