"""Stage: judge each record by its own major version, and give it a form in the other."""

from collections.abc import Callable

import numpy as np

from headrace.client.judging import Faults, rule_faults
from headrace.client.manifest import Manifest
from headrace.client.telling import RETIRED, Teller
from headrace.contracts.migration import Migration
from headrace.contracts.pipeline import end_of
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.converting import Converter
from headrace.pipelines.gate.decoding import decode
from headrace.pipelines.gate.forms import Form, Lookup, Version
from headrace.pipelines.gate.masking import Masker
from headrace.pipelines.gate.rules import apply_rules
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation

Maskers = Callable[[Stream, Manifest], Masker | None]


def versions_of(
    stream: Stream, manifest: Manifest, lookup: Lookup, masker: Maskers = lambda *_: None
) -> "Versions | None":
    """None for a stream that never had two at once."""
    if not manifest.has_migrated:
        return None
    seen = [(one, manifest.of(one)) for one in stream.versions]
    served = [Version(one, own, one.decoder(own.schema_id, lookup), masker(one, own)) for one, own in seen]
    return Versions(served, Teller(stream, manifest, lookup), lookup)


class Versions:
    def __init__(self, served: list[Version], teller: Teller, lookup: Lookup) -> None:
        """The current version comes first. It is alone once `previous` has been removed."""
        self._served, self._teller = served, teller
        self._retirement = served[0].stream.pipeline.previous
        if self._retirement:
            (new, old), migration = served, Migration(served[0].stream)
            self._up = Converter(old, new, migration.up, migration.down, lookup)
            self._down = Converter(new, old, migration.down, migration.up, lookup)

    def read(self, arrivals: Arrivals, verdicts: Verdicts) -> list[Form]:
        """Every valid record has a row in the first form, which is the current version's."""
        own = self._own(arrivals, verdicts)
        if not self._retirement:
            return own
        new, old = own
        late = frozenset(np.flatnonzero(arrivals.times >= end_of(self._retirement.retires)).tolist())
        day, major = self._retirement.retires, old.version.stream.major
        retired = Violation(RETIRED, "", f"version {major} retired on {day}, before the record arrived")
        verdicts.refuse_all({at: (retired,) for at in late if arrivals.majors.get(at) == major})
        return [
            _joined(new, self._up, old.decoded, frozenset(), arrivals, verdicts),
            _joined(old, self._down, new.decoded, late, arrivals, verdicts),
        ]

    def _own(self, arrivals: Arrivals, verdicts: Verdicts) -> list[Form]:
        """Each version's own records. Tombstones are the current one's."""
        told, forms = self._teller.tell(arrivals.batch.values, arrivals.batch.headers), []
        verdicts.refuse_all({at: (why,) for at, why in enumerate(told) if isinstance(why, Violation)})
        for version in self._served:
            stream, major = version.stream, version.stream.major
            among = [position for position, found in enumerate(told) if found == major]
            decoded = decode(stream, version.decoder, arrivals, verdicts, among)
            apply_rules(stream, decoded, verdicts, arrivals.times)
            arrivals.majors |= dict.fromkeys(decoded.rows.tolist(), major)
            verdicts.labels |= dict.fromkeys(among, stream.contract.label)
            forms.append(Form(version, decoded))
        return forms


def _joined(
    form: Form,
    converter: Converter,
    others: Decoded,
    absent: frozenset[int],
    arrivals: Arrivals,
    verdicts: Verdicts,
) -> Form:
    """The form with the other version's records too, which must meet its contract as well."""
    stream = form.version.stream
    converted, labels = converter.convert(others, absent, arrivals, verdicts)
    verdicts.note(*(_of_conversion(stream, one) for one in rule_faults(stream, converted, arrivals.times)))
    return Form(form.version, form.decoded.merged(converted), labels, absent)


def _of_conversion(stream: Stream, faults: Faults) -> Faults:
    lead = f"converted to {stream.contract.label}: "
    return {at: [one._replace(message=lead + one.message) for one in broken] for at, broken in faults.items()}
