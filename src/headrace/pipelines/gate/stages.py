"""The gate's whole pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from headrace.client.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result
from headrace.pipelines.gate.arrivals import Arrivals, receive
from headrace.pipelines.gate.brake import Watch
from headrace.pipelines.gate.counting import count
from headrace.pipelines.gate.decoding import decode
from headrace.pipelines.gate.dispatch import accepted, forwarded
from headrace.pipelines.gate.erasures import Erasures
from headrace.pipelines.gate.fit import check_fit
from headrace.pipelines.gate.forms import Form, Version
from headrace.pipelines.gate.geohash import locate
from headrace.pipelines.gate.hearing import Candidate, Hearing
from headrace.pipelines.gate.home import assign_homes, go_home
from headrace.pipelines.gate.identity import identify
from headrace.pipelines.gate.inference import HomeInference
from headrace.pipelines.gate.limiting import Quota, apply_limits
from headrace.pipelines.gate.masking import Masker
from headrace.pipelines.gate.moves import Machine
from headrace.pipelines.gate.obeying import Orders
from headrace.pipelines.gate.open_set import open_sets, saved
from headrace.pipelines.gate.quarantine import quarantined
from headrace.pipelines.gate.rules import apply_rules
from headrace.pipelines.gate.superseded import refuse_superseded, rows_change
from headrace.pipelines.gate.unknown_fields import count_unknown_fields
from headrace.pipelines.gate.verdicts import ACCEPTED, DEFERRED, Admit, Verdicts, Waivers
from headrace.pipelines.gate.versions import Versions
from headrace.pipelines.limits.claims import Charge
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.decoder import Decoded, Decoder


@dataclass(frozen=True)
class Gate:
    stream: Stream
    manifest: Manifest
    decoder: Decoder
    #: None for a stream with no rate limits.
    charge: Charge | None = None
    masker: Masker | None = None
    watch: Watch | None = None
    #: None for a stream that has only ever had one major version at a time.
    versions: Versions | None = None
    waivers: Waivers = frozenset()
    #: Without it, Kafka keys are taken as they come.
    inference: HomeInference | None = None
    erasures: Erasures = field(default_factory=Erasures)

    def judge(
        self, batch: Batch, states: Mapping[int, Overlay], candidate: Candidate | None = None
    ) -> tuple[Result, list[Form]]:
        """Only a record that is accepted is remembered, or charged to a rate limit."""
        stream, manifest = self.stream, self.manifest
        sets = open_sets(states, manifest, batch.time)
        orders = Orders(batch, manifest, sets, self.erasures.among(batch, manifest))
        arrivals = receive(orders.batch, manifest, orders.replays)
        arrivals.rows_change = rows_change(stream)
        verdicts = Verdicts(arrivals.slots, observing=stream.observes, waivers=self.waivers)
        forms, homes = self.screen(arrivals, verdicts)
        decoded = forms[0].decoded
        refuse_superseded(arrivals, verdicts)
        hearing = candidate and Hearing(candidate, arrivals, verdicts, states)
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
        return Result(outputs, tallies, left), forms

    def screen(self, arrivals: Arrivals, verdicts: Verdicts) -> tuple[list[Form], list[bytes | None]]:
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
        forms: list[Form],
        arrivals: Arrivals,
        homes: list[bytes | None],
        states: Mapping[int, Overlay],
        verdicts: Verdicts,
        admit: Admit | None,
        rivals: Sequence[Machine] = (),
    ) -> None:
        if self.stream.keeps_state:
            identify(forms, arrivals, homes, states, verdicts, rivals, admit)
        elif arrivals.rows_change:  # With tombstones and no primary key, the Kafka key names the row.
            identify(forms, arrivals, list(arrivals.batch.keys), states, verdicts, rivals, admit)

    def quotas(
        self, arrivals: Arrivals, decoded: Decoded, so_far: Verdicts, verdicts: Verdicts
    ) -> list[Quota]:
        """A record pays at home, where it is known whether it passes. The list is empty if none owes."""
        if self.charge is None:
            return []
        arrivals.uncounted.update(np.flatnonzero(~arrivals.paid).tolist())
        limits, places = self.stream.pipeline.rate_limits, so_far.having(ACCEPTED)
        return [Quota(limits, self.charge, arrivals, decoded, places, verdicts)] if len(places) else []

    def _read(self, arrivals: Arrivals, verdicts: Verdicts) -> Form:
        decoded = decode(self.stream, self.decoder, arrivals, verdicts)
        apply_rules(self.stream, decoded, verdicts, arrivals.times)
        return Form(Version(self.stream, self.manifest, self.decoder, self.masker), decoded)

    def idle(self, states: Mapping[int, Overlay], now: int) -> Result:
        """With nothing to judge, the open sets still need renewing."""
        sets = open_sets(states, self.manifest, now)
        return Result({self.manifest.topics.open: saved(sets, self.stream.lifetime_ms)})
