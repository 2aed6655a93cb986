"""The ledger's counts of fields that the schema lacks, and that accepted records keep in a header."""

from collections import Counter
from collections.abc import Mapping, Sequence

from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.forms import Form
from headrace.pipelines.gate.verdicts import ACCEPTED, Verdicts
from headrace.pipelines.ledger import MOST_LABELS, Tally, label_of

#: The ledger's dimension. A label is a path, with `*` for a key that may be personal.
UNKNOWN_FIELD = "unknown_field"


def count_unknown_fields(
    forms: Sequence[Form], arrivals: Arrivals, verdicts: Verdicts, tallies: Mapping[int, Tally]
) -> None:
    seen = Counter(
        (arrivals.slots.item(at), form.decoded.unknown.get(at, ()))
        for form in forms
        for at in form.decoded.kept
        if verdicts.outcomes.item(at) == ACCEPTED
    )
    for (slot, paths), records in seen.items():
        for label in dict.fromkeys(label_of(path.encode()) for path in paths[:MOST_LABELS]):
            tallies[slot].labelled[UNKNOWN_FIELD, label]["accepted"] += records
