"""Stage: hear a version on trial beside the running one. A record passes only if both accept it.

What leaves is the running version's work: its bytes, cell, mask and warnings, and its idea of a duplicate.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from headrace.client import headers as h
from headrace.errors import discreet
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.home import go_home
from headrace.pipelines.gate.identity import machines_of
from headrace.pipelines.gate.limiting import Quota, apply_limits
from headrace.pipelines.gate.verdicts import ACCEPTED, DEFERRED, FORWARDED, QUARANTINED, Admit, Verdicts
from headrace.pipelines.ledger import Tally
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.violation import Violation

if TYPE_CHECKING:
    from headrace.pipelines.gate.stages import Gate

CANDIDATE, RUNNING = "candidate", "running"
#: The ledger's dimension for trials. A label is a `stage_of`.
TRIAL = "trial"


def stage_of(proposal: str, step: str) -> str:
    return f"{proposal}/{step}"


class CandidateFault(Exception):
    """The version on trial raised. Judge the batch again without it."""


@contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in Polars is no Exception.
        raise CandidateFault(discreet(error)) from error


@dataclass(frozen=True)
class Candidate:
    #: With only the rate limits that the running version lacks.
    gate: "Gate"
    proposal: str
    step: str
    #: Refusals of the running version that the candidate is not asked about, and would share.
    agreed: frozenset[Violation]
    #: Whether it keeps state and the running version none. It then says where records go home.
    leads: bool
    #: A major version that it brings, whose records the running version would misread.
    new_major: int | None


class Hearing:
    """Make it once the running version has screened the batch, and then conclude it."""

    def __init__(
        self, candidate: Candidate, arrivals: Arrivals, ours: Verdicts, states: Mapping[int, Overlay]
    ) -> None:
        self._candidate, self._slots, self._ours = candidate, arrivals.slots, ours
        self._theirs = Verdicts(self._slots, observing=candidate.gate.stream.observes, waivers=ours.waivers)
        self._states = states
        with _guarded():
            self._hear(replace(arrivals, majors={}, uncounted=set(), paid=np.zeros_like(arrivals.paid)))

    def conclude(self, quotas: list[Quota], identify: Callable[..., None]) -> None:
        """Runs the running version's identity stage and rate limits, together with the candidate's."""
        judge = self._lead if self._candidate.leads else partial(identify, rivals=self._machines)
        apply_limits([*self._quotas, *quotas], judge, self._states, self._ours, self._theirs)
        ours, proposal = self._ours, self._candidate.proposal
        self._judged = ~np.isin(ours.outcomes, (FORWARDED, DEFERRED))
        theirs = {at: broken for at, broken in self._theirs.violations.items() if self._judged[at]}
        for position, broken in ours.violations.items():
            if position not in theirs and self._candidate.agreed.isdisjoint(broken):
                ours.alone[position] = RUNNING, proposal
        for position, broken in theirs.items():
            if position not in ours.violations:
                ours.alone[position] = CANDIDATE, proposal
            ours.refuse(position, [one._replace(message=f"on trial: {one.message}") for one in broken])

    def count(self, tallies: defaultdict[int, Tally]) -> None:
        label = TRIAL, stage_of(self._candidate.proposal, self._candidate.step)
        for slot, records in enumerate(np.bincount(self._slots[self._judged]).tolist()):
            if records:
                tallies[slot].labelled[label]["records"] += records
        for position, (side, _) in self._ours.alone.items():
            way = "stricter" if side == CANDIDATE else "looser"
            tallies[self._slots.item(position)].labelled[label][way] += 1

    def _hear(self, arrivals: Arrivals) -> None:
        """A record that is on its way home is left to whatever holds there, limits included."""
        gate, ours, theirs = self._candidate.gate, self._ours, self._theirs
        forms, homes = gate.screen(arrivals, theirs)
        if self._candidate.new_major:
            self._hold_new_major(arrivals)
        if self._candidate.leads:
            ours.partitions = np.where(ours.outcomes == ACCEPTED, theirs.partitions, self._slots)
        go_home(arrivals, ours)
        ours.outcomes[(ours.outcomes == ACCEPTED) & (theirs.outcomes == QUARANTINED)] = QUARANTINED
        if gate.charge:
            gate = replace(gate, charge=_guarded()(gate.charge))
        self._quotas = gate.quotas(arrivals, forms[0].decoded, ours, theirs)
        self._machines = machines_of(forms, theirs)
        self._identify = partial(gate.identify, forms, arrivals, homes, self._states, theirs)

    def _lead(self, admit: Admit | None) -> None:
        """The running version keeps no state, so it passes what the candidate would drop as a duplicate."""
        self._theirs.outcomes = self._ours.outcomes.copy()
        with _guarded():
            self._identify(admit)
        self._ours.outcomes[self._theirs.outcomes == QUARANTINED] = QUARANTINED

    def _hold_new_major(self, arrivals: Arrivals) -> None:
        """Such a record may fit the running schema and mean something else. A default is no sign of that."""
        major, settings = self._candidate.new_major, self._candidate.gate.stream.pipeline.previous
        by_default = settings is not None and settings.unmarked == "current"
        early = Violation("version", "", f"version {major} is still on trial")
        for position, told in arrivals.majors.items():
            if told != major or self._ours.outcomes[position] != ACCEPTED:
                continue
            if not by_default or h.text_of(arrivals.batch.headers[position], h.VERSION):
                self._ours.refuse(position, [early])
