"""The state that each home key is in, and whether a record may move it on."""

from collections.abc import Sequence
from struct import Struct

import numpy as np
import polars as pl
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from headrace.contracts.home_key import key_of
from headrace.contracts.rules.rule import Transitions, brief
from headrace.pipelines.gate.batch import BatchVerdicts
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.violations import Violation

#: What is stored: the arrival time, and a hash of the state.
_STANDING = Struct("<q8s")
# No UTF-8 text holds this byte, so it parts a home key from the field's path.
_STATE = b"\xfd"


class BatchTransitions:
    """One rule over one batch. What it objects to goes into the verdicts of its own contract."""

    def __init__(
        self, rule: Transitions, personal: bool, decoded: DecodedBatch, verdicts: BatchVerdicts
    ) -> None:
        self.rule, self._personal, self.verdicts = rule, personal, verdicts
        self._names = {_code(state): brief(state) for state in rule.states}
        #: A key with no state comes from None.
        self.allowed: set[tuple[bytes | None, bytes]] = {(None, _code(state)) for state in rule.first}
        self.allowed |= {(_code(before), _code(after)) for before, after in rule.moves}
        states = key_of(decoded.frame, [rule.path]).cast(pl.String).to_list()
        codes = {state: _code(state) for state in set(states) - {None}}
        #: By position: the state that the record asks for, or None.
        self.codes = np.full(len(verdicts.outcomes), None, dtype=object)
        self.codes[decoded.rows] = np.array(list(map(codes.get, states)), dtype=object)

    def violation(self, before: bytes | None, after: bytes) -> Violation:
        old, new = (
            self._names.get(code or b"", "a state that the rule does not name") for code in (before, after)
        )
        if self._personal:
            message = "the move is not allowed" if before else "the value may not come first"
        elif before:
            message = f"the move from {old} to {new} is not allowed"
        else:
            message = f"{new} may not come first, and no earlier state of this key is remembered"
        return Violation(self.rule.name, self.rule.path, message)


class SlotTransitions:
    """One rule over one slot's records, which are named by their index and taken in order."""

    def __init__(
        self,
        machine: BatchTransitions,
        places: NDArray[np.intp],
        owners: Sequence[bytes],
        times: list[int],
        state: StateTransaction,
    ) -> None:
        suffix = _STATE + machine.rule.path.encode()
        self.refuses, self.verdicts = machine.rule.severity == "error", machine.verdicts
        self._machine, self._times, self._changes = machine, times, state.changes
        self._codes: list[bytes | None] = machine.codes[places].tolist()
        self._keys = [state_key(owner + suffix) for owner in owners]
        self._standings = {key: _STANDING.unpack(value) for key, value in state.read(self._keys).items()}

    def objection(self, index: int) -> Violation | None:
        """A null is no move. A state is forgotten by arrival times, whatever the store still holds."""
        machine, after = self._machine, self._codes[index]
        if after is None:
            return None
        since, before = self._standings.get(self._keys[index], (0, None))
        if self._times[index] - since > machine.rule.lifetime_ms:
            before = None
        return None if (before, after) in machine.allowed else machine.violation(before, after)

    def make(self, index: int) -> None:
        if (after := self._codes[index]) is not None:
            key, time = self._keys[index], self._times[index]
            if (old := self._standings.get(key)) and old[0] > time:
                time = old[0]
            self._standings[key] = time, after
            self._changes[key] = _STANDING.pack(time, after)


def _code(state: str) -> bytes:
    return xxh3_64_digest(state.encode())
