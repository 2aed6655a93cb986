"""The gate's whole pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass

from headrace.client.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result
from headrace.pipelines.gate.arrivals import Arrivals, receive
from headrace.pipelines.gate.brake import Watch
from headrace.pipelines.gate.counting import count
from headrace.pipelines.gate.decoding import decode
from headrace.pipelines.gate.dispatch import accepted, forwarded
from headrace.pipelines.gate.fit import check_fit
from headrace.pipelines.gate.forms import Form, Version
from headrace.pipelines.gate.geohash import locate
from headrace.pipelines.gate.hearing import Candidate, Hearing
from headrace.pipelines.gate.home import find_homes, go_home
from headrace.pipelines.gate.identity import identify
from headrace.pipelines.gate.limiting import apply_limits
from headrace.pipelines.gate.masking import Masker
from headrace.pipelines.gate.obeying import Orders
from headrace.pipelines.gate.open_set import open_sets, saved
from headrace.pipelines.gate.quarantine import quarantined
from headrace.pipelines.gate.rules import apply_rules
from headrace.pipelines.gate.verdicts import DEFERRED, Verdicts, Waivers
from headrace.pipelines.gate.versions import Versions
from headrace.pipelines.limits.claims import Charge
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.decoder import Decoder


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

    def judge(
        self, batch: Batch, states: Mapping[int, Overlay], candidate: Candidate | None = None
    ) -> tuple[Result, list[Form]]:
        """A record's own faults are found before it is charged. `identify` remembers what it accepts."""
        stream, manifest = self.stream, self.manifest
        sets = open_sets(states, manifest, batch.time)
        orders = Orders(batch, manifest, sets)
        arrivals = receive(orders.batch, manifest, orders.replays)
        verdicts = Verdicts(arrivals.slots, observing=stream.observes, waivers=self.waivers)
        forms, homes = self.screen(arrivals, verdicts)
        decoded = forms[0].decoded
        apply_limits(stream.pipeline.rate_limits, self.charge, arrivals, decoded, verdicts)
        hearing = candidate and Hearing(candidate, arrivals, verdicts, states)
        if stream.keeps_state:
            go_home(arrivals, verdicts)
            identify(forms, arrivals, homes, states, verdicts, hearing.machines if hearing else ())
        if hearing:
            hearing.close()
        left = orders.left(verdicts.having(DEFERRED).tolist())
        closed = orders.carry_out(left)
        topics, label = manifest.topics, stream.contract.label
        outputs = {
            **accepted(forms, arrivals, verdicts),
            topics.quarantine: quarantined(label, manifest.limits.quarantine_bytes, arrivals, verdicts, sets),
            topics.inbox: forwarded(arrivals, verdicts) + orders.relayed(left),
            topics.open: saved(sets, stream.lifetime_ms),
        }
        if self.watch:
            self.watch.see(arrivals, verdicts)
        tallies = count(stream, arrivals, decoded, verdicts, closed)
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
        homes = (
            find_homes(stream, manifest.partitions, arrivals, decoded, verdicts) if stream.keeps_state else []
        )
        return forms, homes

    def _read(self, arrivals: Arrivals, verdicts: Verdicts) -> Form:
        decoded = decode(self.stream, self.decoder, arrivals, verdicts)
        apply_rules(self.stream, decoded, verdicts, arrivals.times)
        return Form(Version(self.stream, self.manifest, self.decoder, self.masker), decoded)

    def idle(self, states: Mapping[int, Overlay], now: int) -> Result:
        """With nothing to judge, the open sets still need renewing."""
        sets = open_sets(states, self.manifest, now)
        return Result({self.manifest.topics.open: saved(sets, self.stream.lifetime_ms)})
