"""Repairing in bulk: `field=EXPRESSION`."""

from collections.abc import Sequence
from typing import Protocol

from headrace.contracts.expressions import KINDS, Names, compiling, evaluate
from headrace.contracts.sql.compiler import compile_expression
from headrace.contracts.sql.terms import Term
from headrace.ops.quarantine.held import Held
from headrace.ops.quarantine.rewriting import Changes, Unrepairable
from headrace.ops.quarantine.selection import Chooser
from headrace.schemas.decoder import Decoded
from headrace.schemas.types import overlaps

_NO_ORIGINAL = "repaired before, and the topic no longer holds the original; use `quarantine export`"


class Repair(Protocol):
    #: For the audit: what is changed, and never to what.
    recorded: dict[str, object]

    def covers(self, held: Held) -> bool: ...

    def changes(self, records: Sequence[Held], decoded: Decoded) -> list[Changes | Unrepairable]: ...

    def unmet(self) -> int:
        """How many records it names that were not among the chosen."""


class Assignments:
    """Every expression reads the record as it was. Raises ConfigError for one that cannot be used."""

    def __init__(self, assignments: Sequence[str], chooser: Chooser) -> None:
        self._stream, self._hidden = chooser.quarantine.stream, chooser.display.personal
        self._terms: dict[str, Term] = {}
        self._read: set[str] = set()
        for assignment in assignments:
            with compiling("--set"):
                self._compile(assignment)
        self.recorded: dict[str, object] = {"set": list(self._terms)}

    def covers(self, held: Held) -> bool:
        return True

    def unmet(self) -> int:
        return 0

    def changes(self, records: Sequence[Held], decoded: Decoded) -> list[Changes | Unrepairable]:
        columns = {path: evaluate(term, decoded.frame) for path, term in self._terms.items()}
        found: list[Changes | Unrepairable] = [
            Unrepairable("there is no decoded value to set a field of")
        ] * len(records)
        for row, position in enumerate(decoded.rows.tolist()):
            new = {path: values[row] for path, values in columns.items()}
            # Such a field reads as null, which would silently replace what it holds.
            misfits = [one.field for one in decoded.violations.get(position, ()) if one.rule != "required"]
            if records[position].repaired:
                found[position] = Unrepairable(_NO_ORIGINAL)
            elif unfit := next((path for path in misfits if overlaps(path, self._read)), None):
                found[position] = Unrepairable(f"{unfit} does not fit its type, so SQL cannot read it")
            elif failed := next((path for path, value in new.items() if isinstance(value, ValueError)), None):
                found[position] = Unrepairable(f"the new value of {failed} cannot be computed")
            else:
                found[position] = new
        return found

    def _compile(self, assignment: str) -> None:
        name, _, sql = assignment.partition("=")
        if not sql.strip():
            raise ValueError("write FIELD=EXPRESSION, such as total=ABS(total) or \"currency='EUR'\"")
        names, personal = Names(self._stream, self._hidden), self._stream.contract.personal
        path, term = names.path(name.strip()), compile_expression(sql, names.resolve)
        if overlaps(path, self._terms):
            raise ValueError(f"{path} is set twice")
        if path not in personal and any(overlaps(one, personal) for one in names.read):
            raise ValueError(f"{path} is not personal, so it may not be made from a field that is")
        if term.kind not in KINDS:
            raise ValueError(
                f"{path} cannot be set to {term.kind}; use `quarantine export` and edit the file"
            )
        evaluate(term, self._stream.schema.empty_frame)
        self._terms[path] = term
        self._read |= names.read
