"""The gate's whole pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass

from headrace.client.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result
from headrace.pipelines.gate.arrivals import receive
from headrace.pipelines.gate.counting import count
from headrace.pipelines.gate.decoding import decode
from headrace.pipelines.gate.dispatch import forwarded, validated
from headrace.pipelines.gate.fit import check_fit
from headrace.pipelines.gate.geohash import locate
from headrace.pipelines.gate.home import go_home
from headrace.pipelines.gate.identity import identify
from headrace.pipelines.gate.quarantine import quarantined
from headrace.pipelines.gate.rules import apply_rules
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.decoder import Decoded, Decoder


@dataclass(frozen=True)
class Gate:
    stream: Stream
    manifest: Manifest
    decoder: Decoder

    def judge(self, batch: Batch, states: Mapping[int, Overlay]) -> tuple[Result, Decoded]:
        """Whatever can refuse a record comes before `identify`, which remembers the rest as accepted."""
        stream, manifest = self.stream, self.manifest
        arrivals = receive(batch, manifest)
        verdicts = Verdicts(arrivals.slots)
        decoded = decode(stream, self.decoder, arrivals, verdicts)
        apply_rules(stream, decoded, verdicts)
        locate(stream.pipeline.geohash, decoded, verdicts)
        check_fit(manifest.limits, arrivals, decoded, verdicts)
        if stream.keeps_state:
            homes = go_home(stream, manifest.partitions, arrivals, decoded, verdicts)
            identify(stream, arrivals, decoded, homes, states, verdicts)
        topics, label = manifest.topics, stream.contract.label
        outputs = {
            topics.validated: validated(label, arrivals, decoded, verdicts),
            topics.quarantine: quarantined(label, manifest.limits.quarantine_bytes, arrivals, verdicts),
            topics.inbox: forwarded(arrivals, verdicts),
        }
        return Result(outputs, count(stream, arrivals, decoded, verdicts)), decoded
