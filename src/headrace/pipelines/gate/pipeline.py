"""Stage: hear a version on trial beside the running one. A record passes only if both accept it.

What leaves is the running version's work: its bytes, cell, mask and warnings, and its idea of a duplicate.

The gate's whole pipeline.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.erasures import Erasures
from headrace.catalog.ledger import Tally
from headrace.catalog.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.core.errors import safe_message
from headrace.governance.versions import CANARY_DIMENSION, CANDIDATE, RUNNING, canary_label
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import (
    ACCEPTED,
    DEFERRED,
    FORWARDED,
    QUARANTINED,
    Admit,
    Arrivals,
    BatchVerdicts,
    Waivers,
    receive,
)
from headrace.pipelines.gate.pause import RejectionRate
from headrace.pipelines.gate.quarantine_commands import QuarantineCommands, open_sets, saved
from headrace.pipelines.gate.stages.convert import MajorVersions
from headrace.pipelines.gate.stages.count import count, count_unknown_fields
from headrace.pipelines.gate.stages.decode import apply_rules, decode
from headrace.pipelines.gate.stages.dedupe import identify, machines_of
from headrace.pipelines.gate.stages.fit import check_fit
from headrace.pipelines.gate.stages.forms import ServedVersion, VersionRecords
from headrace.pipelines.gate.stages.geohash import locate
from headrace.pipelines.gate.stages.mask import Masker
from headrace.pipelines.gate.stages.rate_limit import BatchQuota, apply_limits
from headrace.pipelines.gate.stages.route import HomeInference, assign_homes, go_home
from headrace.pipelines.gate.stages.superseded import reject_superseded, rows_change
from headrace.pipelines.gate.stages.transitions import BatchTransitions
from headrace.pipelines.gate.stages.write import accepted, forwarded, quarantined
from headrace.pipelines.limits.claims import Charge
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.model.violations import Violation


class CandidateError(Exception):
    """The version on trial raised. Judge the batch again without it."""


@contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in Polars is no Exception.
        raise CandidateError(safe_message(error)) from error


@dataclass(frozen=True)
class CanaryCandidate:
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


class CanaryRun:
    """Make it once the running version has screened the batch, and then conclude it."""

    def __init__(
        self,
        candidate: CanaryCandidate,
        arrivals: Arrivals,
        ours: BatchVerdicts,
        states: Mapping[int, StateTransaction],
    ) -> None:
        self._candidate, self._slots, self._ours = candidate, arrivals.slots, ours
        self._theirs = BatchVerdicts(
            self._slots, observing=candidate.gate.stream.observes, waivers=ours.waivers
        )
        self._states = states
        with _guarded():
            self._hear(replace(arrivals, majors={}, uncounted=set(), paid=np.zeros_like(arrivals.paid)))

    def conclude(self, quotas: list[BatchQuota], identify: Callable[..., None]) -> None:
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
            ours.reject(position, [one._replace(message=f"on trial: {one.message}") for one in broken])

    def count(self, tallies: defaultdict[int, Tally]) -> None:
        label = CANARY_DIMENSION, canary_label(self._candidate.proposal, self._candidate.step)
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
                self._ours.reject(position, [early])


@dataclass(frozen=True)
class Gate:
    stream: Stream
    manifest: Manifest
    decoder: Decoder
    #: None for a stream with no rate limits.
    charge: Charge | None = None
    masker: Masker | None = None
    watch: RejectionRate | None = None
    #: None for a stream that has only ever had one major version at a time.
    versions: MajorVersions | None = None
    waivers: Waivers = frozenset()
    #: Without it, Kafka keys are taken as they come.
    inference: HomeInference | None = None
    erasures: Erasures = field(default_factory=Erasures)

    def process(
        self,
        batch: RecordBatch,
        states: Mapping[int, StateTransaction],
        candidate: CanaryCandidate | None = None,
    ) -> tuple[ProcessorResult, list[VersionRecords]]:
        """Only a record that is accepted is remembered, or charged to a rate limit."""
        stream, manifest = self.stream, self.manifest
        sets = open_sets(states, manifest, batch.time)
        orders = QuarantineCommands(batch, manifest, sets, self.erasures.among(batch, manifest))
        arrivals = receive(orders.batch, manifest, orders.replays)
        arrivals.rows_change = rows_change(stream)
        verdicts = BatchVerdicts(arrivals.slots, observing=stream.observes, waivers=self.waivers)
        forms, homes = self.screen(arrivals, verdicts)
        decoded = forms[0].decoded
        reject_superseded(arrivals, verdicts)
        hearing = candidate and CanaryRun(candidate, arrivals, verdicts, states)
        if stream.keeps_state:
            go_home(arrivals, verdicts)
        quotas = self.quotas(arrivals, decoded, verdicts, verdicts)
        by_identity = partial(self.identify, forms, arrivals, homes, states, verdicts)
        if hearing:
            hearing.conclude(quotas, by_identity)
        else:
            apply_limits(quotas, by_identity, states, verdicts)
        if self.inference:
            self.inference.send_on(manifest, arrivals, decoded, verdicts)
        left = orders.left(verdicts.having(DEFERRED).tolist())
        closed = orders.carry_out(left)
        topics, label = manifest.topics, stream.contract.label
        personal = {path for one in stream.versions for path in one.contract.personal}
        outputs = {
            **accepted(forms, arrivals, verdicts),
            topics.quarantine: quarantined(
                label, manifest.limits.quarantine_bytes, arrivals, verdicts, sets, personal
            ),
            topics.inbox: forwarded(arrivals, verdicts) + orders.relayed(left),
            topics.open: saved(sets, stream.lifetime_ms),
        }
        if self.watch:
            self.watch.see(arrivals, verdicts)
        tallies = count(stream, arrivals, decoded, verdicts, closed)
        orders.count_erased(left, label, tallies)
        count_unknown_fields(forms, arrivals, verdicts, tallies)
        if hearing:
            hearing.count(tallies)
        return ProcessorResult(outputs, tallies, left), forms

    def validate(self, batch: RecordBatch) -> "GateBatch":
        """Runs only the stages that need no state."""
        arrivals = receive(batch, self.manifest, {})
        verdicts = BatchVerdicts(arrivals.slots, observing=self.stream.observes)
        decoded = self.screen(arrivals, verdicts)[0][0].decoded
        return GateBatch(decoded, verdicts.outcomes == QUARANTINED, arrivals.replay_key)

    def screen(
        self, arrivals: Arrivals, verdicts: BatchVerdicts
    ) -> tuple[list[VersionRecords], list[bytes | None]]:
        """The stages that look at each record by itself. Gives the home keys too."""
        stream, manifest = self.stream, self.manifest
        forms = self.versions.read(arrivals, verdicts) if self.versions else [self._read(arrivals, verdicts)]
        decoded = forms[0].decoded
        locate(stream.pipeline.geohash, decoded, verdicts)
        for form in forms:
            check_fit(stream, manifest.limits, arrivals, form.decoded, verdicts)
            if masker := form.version.masker:
                form.masked = masker.mask(manifest.limits.inbox_bytes, arrivals, form.decoded, verdicts)
        return forms, assign_homes(stream, manifest, self.inference, arrivals, decoded, verdicts)

    def identify(
        self,
        forms: list[VersionRecords],
        arrivals: Arrivals,
        homes: list[bytes | None],
        states: Mapping[int, StateTransaction],
        verdicts: BatchVerdicts,
        admit: Admit | None,
        rivals: Sequence[BatchTransitions] = (),
    ) -> None:
        if self.stream.keeps_state:
            identify(forms, arrivals, homes, states, verdicts, rivals, admit)
        elif arrivals.rows_change:  # With tombstones and no primary key, the Kafka key names the row.
            identify(forms, arrivals, list(arrivals.batch.keys), states, verdicts, rivals, admit)

    def quotas(
        self, arrivals: Arrivals, decoded: DecodedBatch, so_far: BatchVerdicts, verdicts: BatchVerdicts
    ) -> list[BatchQuota]:
        """A record pays at home, where it is known whether it passes. The list is empty if none owes."""
        if self.charge is None:
            return []
        arrivals.uncounted.update(np.flatnonzero(~arrivals.paid).tolist())
        limits, places = self.stream.pipeline.rate_limits, so_far.having(ACCEPTED)
        return [BatchQuota(limits, self.charge, arrivals, decoded, places, verdicts)] if len(places) else []

    def _read(self, arrivals: Arrivals, verdicts: BatchVerdicts) -> VersionRecords:
        decoded = decode(self.stream, self.decoder, arrivals, verdicts)
        apply_rules(self.stream, decoded, verdicts, arrivals.times)
        return VersionRecords(ServedVersion(self.stream, self.manifest, self.decoder, self.masker), decoded)

    def idle(self, states: Mapping[int, StateTransaction], now: int) -> ProcessorResult:
        """With nothing to judge, the open sets still need renewing."""
        sets = open_sets(states, self.manifest, now)
        return ProcessorResult({self.manifest.topics.open: saved(sets, self.stream.lifetime_ms)})


@dataclass
class GateBatch:
    decoded: DecodedBatch
    rejected: NDArray[np.bool_]
    replay_key: Callable[[int], bytes]
