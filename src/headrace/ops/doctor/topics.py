"""Settings of a topic that would lose records or state, or stop a stream."""

from collections.abc import Mapping

from headrace.client.sizes import limit_of
from headrace.cluster import Topic
from headrace.ops.doctor.findings import Level, Note, Notes
from headrace.ops.doctor.inventory import APPLY, Use

_DAY_MS = 86_400_000
_HOLDS = {
    "raw": "records that the gate has not read",
    "validated": "records that consumers have not read",
    "masked": "records that consumers have not read",
    "quarantine": "records that are held",
    "inbox": "records on their way, and replays",
    "journal": "state, and duplicates then pass",
    "ledger": "positions and counts",
    "open": "the list of open records",
    "catalog": "what was applied",
    "audit": "the audit trail",
    "monitor": "health, alerts and acknowledgements",
    "cursor": "a connector's place",
}
#: How long these keep what they have passed on is their owner's choice.
_PASSING = ("raw", "validated", "masked")


def check_identity(name: str, use: Use, found: Topic | None) -> Notes:
    if found is None:
        yield Note(
            "error", f"{name} is missing", f"{APPLY}, which makes it empty" if use.ours else "create it"
        )
    elif use.id not in (None, found.id):
        yield Note("error", f"{name} was deleted and made again", f"{APPLY} to take it on")


def check_settings(name: str, use: Use, config: Mapping[str, str]) -> Notes:
    def note(level: Level, key: str, wanted: object, harm: str) -> Note:
        command = (
            f"kafka-configs --alter --entity-type topics --entity-name {name} --add-config {key}={wanted}"
        )
        return Note(level, f"{name} has {key}={config[key]}, which {harm}", command)

    loses, policy = f"can lose {_HOLDS.get(use.role)}", set(config["cleanup.policy"].split(","))
    grave: Level = "error" if use.ours else "warning"
    for key, wanted in use.wanted.items():
        if config.get(key, wanted) == wanted:
            continue
        if key == "cleanup.policy" and (use.ours or use.role != "validated"):
            yield note(grave, key, wanted, loses)
        elif key.startswith("retention.") and "delete" in policy and not use.expires:
            yield note("warning" if use.role in _PASSING else grave, key, wanted, loses)
        elif key == "message.timestamp.type":
            level: Level = "warning" if use.role in _PASSING else grave
            yield note(level, key, wanted, "gives its records other times than Headrace counts on")
        elif key.startswith("message.timestamp.") and use.ours:
            yield note("error", key, wanted, "stops the stream at a record with a wild timestamp")
    if use.role == "raw" and not use.expires and 0 <= int(config["retention.ms"]) < _DAY_MS:
        yield note("warning", "retention.ms", 7 * _DAY_MS, f"{loses} after a stop of less than a day")
    if limit_of(config) < use.least_bytes:
        yield note("error", "max.message.bytes", use.least_bytes, "stops the stream at a large record")
    if config.get("unclean.leader.election.enable") == "true":
        yield note(grave, "unclean.leader.election.enable", "false", "can lose committed records")
