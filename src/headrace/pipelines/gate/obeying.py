"""Stage: carry out the commands in the inbox. One for an entry that is closed counts nowhere."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from headrace.client import headers as h
from headrace.client.manifest import Manifest
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.gate.cells import DISCARDED, cell_of, since_of
from headrace.pipelines.gate.commands import Command, Event, Stage, command_among
from headrace.pipelines.gate.open_set import OpenSet
from headrace.pipelines.ledger import Tally, label_of

_COUNTED = {"replay": "replayed", "discard": "discarded", "erase": "erased", "expire": "expired"}
# Looking up a member of an enum is slow.
_SENT, _TAKEN = Stage.SENT, Stage.TAKEN


class Orders:
    """Decides first and acts later, since a throttle may yet leave the end of the batch for another time."""

    def __init__(
        self, batch: Batch, manifest: Manifest, sets: Mapping[int, OpenSet], erased: Sequence[int] = ()
    ) -> None:
        """`erased` are the positions of erased records that a seek has brought again. No stage sees them."""
        self._batch, self._sets, self._erased, self._slots = batch, sets, erased, manifest.partitions
        #: By position in the batch: the commands that found their entries open.
        self._taken: dict[int, Command] = {}
        #: By slot and number: the cells as they will be, should nothing be left.
        self._cells: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._relayed: dict[int, Command] = {}
        commands = _commands(batch, manifest)
        spent = self._follow(commands).union(erased)
        self._kept: Sequence[int] = range(len(batch))
        if spent:
            self._kept = [position for position in self._kept if position not in spent]
        #: What the other stages judge, and the replays among that by position.
        self.batch = batch.only(self._kept) if spent else batch
        self.replays = (
            {new: commands[old] for new, old in enumerate(self._kept) if old in commands}
            if spent
            else commands
        )
        if self.replays:
            timestamps = list(self.batch.timestamps)
            for position, command in self.replays.items():
                timestamps[position] = command.timestamp
            self.batch = replace(self.batch, timestamps=timestamps)

    def left(self, deferred: Sequence[int]) -> range:
        """The end of the whole batch, from the first of the judged records that was deferred."""
        return range(self._kept[deferred[0]] if len(deferred) else len(self._batch), len(self._batch))

    def carry_out(self, left: range) -> defaultdict[int, Counter[Event]]:
        """Gives what was closed, by slot."""
        taken = [pair for pair in self._taken.items() if pair[0] not in left] if left else self._taken.items()
        headers, seen = self._batch.headers, []
        for position, command in taken:
            if command.action != "classify":
                own = headers[position] or ()
                producer = dict(own).get(h.PRODUCER) if len(own) > 1 else None
                seen.append((command.slot, command.action, producer, command.contract))
            if command.action == "discard":
                self._sets[command.slot].note_end(DISCARDED, command.slot, command.number)
        for slot, cells in (self._cells_after(taken) if left else self._cells).items():
            self._sets[slot].update(cells)
        closed: defaultdict[int, Counter[Event]] = defaultdict(Counter)
        for (slot, action, producer, contract), records in Counter(seen).items():
            closed[slot][Event(_COUNTED[action], producer, contract)] = records
        return closed

    def count_erased(self, left: range, contract: str, tallies: defaultdict[int, Tally]) -> None:
        """Each repeats a record that has had its outcome, so it counts as a duplicate."""
        for position in self._erased:
            if position not in left:
                tally = tallies[self._batch.partitions[position] % self._slots]
                producer = dict(self._batch.headers[position] or ()).get(h.PRODUCER)
                tally.counts.update(received=1, duplicates=1)
                for label in ("contract", contract), ("producer", label_of(producer)):
                    tally.labelled[label]["duplicates"] += 1

    def relayed(self, left: range) -> list[Output]:
        batch, outputs = self._batch, list[Output]()
        for position, command in self._relayed.items():
            if position not in left:
                slot, command.route = command.route[0], command.route[1:]
                headers = [*(batch.headers[position] or ())[:-1], command.header]
                outputs.append((batch.values[position], batch.keys[position], slot, 0, headers))
        return outputs

    def _follow(self, commands: Mapping[int, Command]) -> set[int]:
        """Gives the positions of those that bring no record to judge here."""
        partitions, spent = self._batch.partitions, set()
        for position, command in commands.items():
            if command.stage is _SENT and command.slot == partitions[position]:
                cells, number = self._cells[command.slot], command.number
                if not (before := cells[number] if number in cells else self._sets[command.slot][number]):
                    spent.add(position)
                    continue
                self._taken[position] = command
                if command.action != "replay":
                    cells[number] = command.cell = _left_by(command, before)
                    spent.add(position)
                    continue
                cells[number], command.stage, command.cell = 0, _TAKEN, before
            if command.route:
                self._relayed[position] = command
            if command.route or command.stage is _SENT:
                spent.add(position)
        return spent

    def _cells_after(self, taken: Iterable[tuple[int, Command]]) -> dict[int, dict[int, int]]:
        cells: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for _, command in taken:
            cells[command.slot][command.number] = command.cell if command.action == "classify" else 0
        return cells


def _left_by(command: Command, before: int) -> int:
    return cell_of(since_of(before), command.cell) if command.action == "classify" else 0


def _commands(batch: Batch, manifest: Manifest) -> dict[int, Command]:
    inbox, slots = manifest.topics.inbox, manifest.partitions
    if inbox not in batch.topics:
        return {}
    return {
        position: command
        for position, (topic, headers) in enumerate(zip(batch.topics, batch.headers, strict=True))
        if topic == inbox and (command := command_among(headers, slots))
    }
