"""Stage: carry out the commands in the inbox. One for an entry that is closed counts nowhere."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.client import headers as h
from headrace.client.manifest import Manifest
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.gate.cells import cell_of, since_of
from headrace.pipelines.gate.commands import Command, Event, Stage
from headrace.pipelines.gate.open_set import OpenSet

_COUNTED = {"replay": "replayed", "discard": "discarded", "erase": "erased"}


class Orders:
    """Decides first and acts later, since a throttle may yet leave the end of the batch for another time."""

    def __init__(self, batch: Batch, manifest: Manifest, sets: Mapping[int, OpenSet]) -> None:
        self._batch, self._sets = batch, sets
        #: By position in the batch: the command, and the cell that it leaves behind.
        self._changes: list[tuple[int, Command, int]] = []
        self._cells: dict[tuple[int, int], int] = {}
        self._relayed: dict[int, Command] = {}
        commands = _commands(batch, manifest)
        spent = {position for position, command in commands.items() if not self._is_judged(position, command)}
        self._kept: Sequence[int] = range(len(batch))
        if spent:
            self._kept = [position for position in self._kept if position not in spent]
        #: What the other stages judge, and the replays among that by position.
        self.batch = batch.only(self._kept) if spent else batch
        self.replays = (
            {new: commands[old] for new, old in enumerate(self._kept) if old in commands} if commands else {}
        )
        if self.replays:
            self.batch = replace(self.batch, timestamps=list(self.batch.timestamps))
            for position, command in self.replays.items():
                self.batch.timestamps[position] = command.timestamp

    def left(self, deferred: Sequence[int]) -> range:
        """The end of the whole batch, from the first of the judged records that was deferred."""
        return range(self._kept[deferred[0]] if len(deferred) else len(self._batch), len(self._batch))

    def carry_out(self, left: range) -> defaultdict[int, Counter[Event]]:
        """Gives what was closed, by slot."""
        closed: defaultdict[int, Counter[Event]] = defaultdict(Counter)
        for position, command, cell in self._changes:
            if position not in left:
                self._sets[command.slot][command.number] = cell
                if not cell:
                    producer = dict(self._batch.headers[position] or ()).get(h.PRODUCER)
                    closed[command.slot][Event(_COUNTED[command.action], producer, command.contract)] += 1
        return closed

    def relayed(self, left: range) -> list[Output]:
        batch, outputs = self._batch, list[Output]()
        for position, command in self._relayed.items():
            if position not in left:
                slot, command.route = command.route[0], command.route[1:]
                headers = [*(batch.headers[position] or ())[:-1], command.header]
                outputs.append((batch.values[position], batch.keys[position], slot, 0, headers))
        return outputs

    def _is_judged(self, position: int, command: Command) -> bool:
        here = command.slot == self._batch.partitions[position]
        if command.stage is Stage.SENT and here and not self._take(position, command):
            return False
        if command.route:
            self._relayed[position] = command
        return not command.route and command.stage is not Stage.SENT

    def _take(self, position: int, command: Command) -> bool:
        """Whether this is a replay that has found its entry open."""
        entry = command.slot, command.number
        before = self._cells[entry] if entry in self._cells else self._sets[command.slot][command.number]
        if not before:
            return False
        after = cell_of(since_of(before), command.cell) if command.action == "classify" else 0
        self._cells[entry] = after
        self._changes.append((position, command, after))
        command.stage, command.cell = Stage.TAKEN, before
        return command.action == "replay"


def _commands(batch: Batch, manifest: Manifest) -> dict[int, Command]:
    inbox = manifest.topics.inbox
    if inbox not in batch.topics:
        return {}
    return {
        position: command
        for position, (topic, headers) in enumerate(zip(batch.topics, batch.headers, strict=True))
        if topic == inbox and (command := Command.among(headers, manifest.partitions))
    }
