"""Has a release of Headrace write every stored format, and packs what it wrote.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE/src python -m tests.released.write ARCHIVE

The archive holds the broker's log directory, two workspaces with a worker's disk, the rows of the connectors'
API, and what the release itself reported at the end. Every window and retention is a century long.

A raw record with the header `again` was accepted, and the test sends it once more: `disk` while the worker
has its old disk, `journal` once that is deleted.
"""

import json
import sys
import tarfile
import tempfile
import uuid
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from pathlib import Path

from confluent_kafka import Producer

from tests.released.deployment import LOGS, deployed, eventually

CENTURY = "36500d"
NOON = 1_780_000_000_000
JSON = ("content-type", b"application/json")


def optional(name, type):
    return {"name": name, "type": ["null", type], "default": None}


def kind(*symbols):
    enum = {"type": "enum", "name": "Kind", "symbols": ["SALE", "OTHER", *symbols], "default": "OTHER"}
    return {"name": "kind", "type": enum, "default": "SALE"}


def price(scale):
    return optional("price", {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": scale})


SHOP = {"type": "record", "name": "Shop", "fields": [{"name": "floor", "type": "int", "default": 1}]}
FIELDS = [
    {"name": "id", "type": "string"},
    {"name": "amount", "type": "long"},
    {"name": "revision", "type": "int", "default": 0},
    {"name": "currency", "type": "string", "default": "EUR"},
    {"name": "day", "type": {"type": "int", "logicalType": "date"}, "default": 0},
    {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}, "default": 0},
    {"name": "tags", "type": {"type": "array", "items": "string"}, "default": []},
    {"name": "labels", "type": {"type": "map", "values": "long"}, "default": {}},
    kind(),
    price(2),
    optional("shop", SHOP),
    *(optional(name, "string") for name in ("account", "state", "email")),
    *(optional(name, "double") for name in ("lat", "lon")),
]


def schema(*changed, without=(), name="Event"):
    fields = {field["name"]: field for field in (*FIELDS, *changed) if field["name"] not in without}
    return {"type": "record", "name": name, "namespace": "shop", "fields": list(fields.values())}


OWN = schema()
NET = schema({"name": "net", "type": "long"}, without=["amount"])
FULL = {
    "revision": 7,
    "currency": "GBP",
    "tags": ["a", "b"],
    "labels": {"x": 1, "y": 2},
    "kind": "OTHER",
    "shop": {"floor": 3},
    "email": "ada@example.com",
    "lat": 52.5,
}
#: By name: a writer's schema, or None for JSON, and a record's fields beside its id and amount.
FORMS = {
    "defaults": (OWN, {}),
    "full": (OWN, FULL | {"price": Decimal("12.50"), "day": date(2026, 5, 1), "time": NOON}),
    "nested-default": (OWN, {"shop": {"floor": 1}}),
    "older-writer": (schema(without=["currency", "tags", "kind", "shop"]), {}),
    "newer-writer": (schema(optional("channel", "string")), {"channel": "web"}),
    "newer-writer-default": (schema(optional("channel", "string")), {}),
    "other-default": (schema({"name": "currency", "type": "string", "default": "USD"}), {}),
    "other-symbol": (schema(kind("REFUND")), {"kind": "REFUND"}),
    "other-scale": (schema(price(4)), {"price": Decimal("12.5000")}),
    "promoted": (schema({"name": "amount", "type": "int"}), {}),
    "aliased": (schema(name="Happening"), {}),
    "json-defaults": (None, {}),
    "json-full": (None, FULL | {"price": "12.50", "day": "2026-05-01"}),
    "json-unknown-key": (None, {"coupon": "SPRING"}),
}

TOML = """\
[env.prod]
bootstrap = "${{BOOTSTRAP}}"
registry = "${{REGISTRY}}"
redis = "${{REDIS}}"
prefix = "{prefix}"
"""
CONTRACT = """\
apiVersion: v3.2.0
kind: DataContract
id: {name}
version: {major}.0.0
status: active
team: {{name: shop, members: [{{username: owner@example.com, role: owner}}]}}
schema:
  - name: Event
    properties:
      - {{name: id, logicalType: string, required: true, primaryKey: true}}
      - {{name: {amount}, logicalType: integer, logicalTypeOptions: {{minimum: 0}}}}
      - {{name: email, logicalType: string, tags: [pii]}}
{more}"""
OBJECTIVE = """\
    quality:
      - {id: attended, type: custom, engine: headrace, implementation: {quarantineAge: {maxAge: 1s}}}
slaProperties:
  - {property: retention, value: 36500, unit: d}
"""
TRANSITIONS = """\
      - {name: account, logicalType: string, required: true, partitioned: true}
      - name: state
        logicalType: string
        quality:
          - id: life
            type: custom
            engine: headrace
            implementation: {transitions: {first: [new], moves: {new: [paid]}, lifetime: 36500d}}
"""
BY_DAY = "      - {name: day, logicalType: date, required: true, partitioned: true}\n"
PLACED = "eventTime: time\ngeohash: {lat: lat, lon: lon}"
PREVIOUS = """\
previous:
  contract: contracts/prices.v1.odcs.yaml
  schema: schemas/prices.v1.avsc
  retires: 2199-12-31
  up: {net: amount * 2}
  down: {amount: ROUND(net / 2)}
"""
CONNECTOR = """\
stream: feed
url: "http://127.0.0.1:${{API_PORT}}/{name}"
items: rows
paging: {{style: token, path: next, param: after}}
retry: {{attempts: 2, backoff: 1ms}}
"""
POLLING = "interval: 1h\nincremental: {field: revision, format: number, param: since, lookBack: 2}\n"
POLICY = """\
people:
  ann: {{key: {ann}, roles: [steward]}}
  bob: {{key: {bob}, roles: [steward]}}
rules: [{{role: steward, approvals: 1}}]
rollout: {{minRecords: 2}}
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def stream(name, pipeline="", contract="", dedupe="", major=1):
    avro, amount, stem = (OWN, "amount", f"{name}.v1") if major == 1 else (NET, "net", f"{name}.v2")
    return {
        f"schemas/{stem}.avsc": json.dumps(avro | {"aliases": ["Happening"]}),
        f"contracts/{stem}.odcs.yaml": CONTRACT.format(name=name, major=major, amount=amount, more=contract),
        f"pipelines/{name}.yaml": f"contract: contracts/{stem}.odcs.yaml\nschema: schemas/{stem}.avsc\n"
        f"partitions: 2\ndedupe: {{window: {CENTURY}, {dedupe}}}\n{pipeline}\n",
    }


class Script:
    def __init__(self, site):
        self.site = site

    def send(self, name, id, amount=1, *, writer=OWN, key=..., partition=0, again=None, **fields):
        """The Kafka key is the id, unless one is given."""
        record, headers = {"id": id, "amount": amount, **fields}, [("again", again)] if again else []
        value = self.site.avro(record, writer) if writer else json.dumps(record)
        headers += [] if writer or name == "feed" else [JSON]
        self.site.send(f"{name}.raw", value, id if key is ... else key, partition, headers)

    def set_up(self):
        write_files(
            self.site.root / "plain",
            {"headrace.toml": TOML.format(prefix="")}
            | stream("orders", "masked: {hash: [email]}", OBJECTIVE)
            | stream("rows", "tombstones: pass", dedupe="updates: accept")
            | stream("payments", contract=TRANSITIONS)
            | stream("clicks")
            | stream("daily", contract=BY_DAY)
            | stream("feed", "input: json")
            | stream("prices")
            | stream("riders", PLACED)
            | stream("drivers", PLACED)
            | {
                "pipelines/near.yaml": "partitions: 2\n"
                f"join: {{left: riders, right: drivers, radius: 500m, within: 2m, grace: {CENTURY}}}\n",
                "connectors/walk.yaml": CONNECTOR.format(name="walk"),
                "connectors/poll.yaml": CONNECTOR.format(name="poll") + POLLING,
            },
        )
        self.site.command("apply")

    def accept(self):
        for again in ("disk", "journal"):
            for number, (form, (writer, fields)) in enumerate(FORMS.items()):
                options = {"writer": writer, "again": again, "partition": number % 2, **fields}
                self.send("orders", f"{again}-{form}", **options)
                self.send("rows", f"{again}-{form}", **options)
            for number in range(4):
                id, options = f"{again}-{number}", {"again": again, "partition": number % 2}
                self.send("clicks", id, key=str(uuid.uuid4()), **options)
                self.send("daily", id, key=None, day=date(2026, 5, 1 + number // 3), **options)
                self.send("payments", id, key=None, account=id, state="new", **options)
                self.send("feed", id, writer=None, **options, **[{}, {"coupon": "SPRING"}][number % 2])
            self.send("prices", f"{again}-before", 10, again=again)
        self.send("orders", "disk-defaults")  # A duplicate.
        self.send("orders", "edited", 1)
        self.send("riders", "held-rider", lat=52.5, lon=13.4, time=NOON)
        self.send("drivers", "held-driver", lat=48.1, lon=11.5, time=NOON)
        self.send("riders", "paired-rider", lat=40.7, lon=-74.0, time=NOON)
        self.send("drivers", "paired-driver", lat=40.7, lon=-74.0, time=NOON)

    def change_rows(self):
        """Each row's second version is quarantined. Then comes a third, a tombstone, or nothing."""
        for id in ("updated", "deleted", "stuck"):
            self.send("rows", id, 1, revision=1)
            self.send("rows", id, -2, revision=2)
        self.send("rows", "updated", 3, revision=3, again="journal")
        self.site.send("rows.raw", None, "deleted")

    def quarantine(self):
        site = self.site
        names = "erased", "open", "classified", "repaired", "queued", "recovered", "discarded"
        for number, id in enumerate(names):
            self.send("orders", id, -5, partition=number % 2)
        self.send("orders", "open-json", -5, writer=None)
        site.send("orders.raw", b"not Avro", "undecodable")
        site.drain()
        for command, id, *options in (
            ("replay", "repaired", "--set", "amount=amount*100"),
            ("replay", "recovered", "--set", "amount=ABS(amount)"),
            ("classify", "classified", "--as", "producer-bug"),
            ("discard", "discarded", "--reason", "a test order"),
            ("erase", "erased", "--reason", "asked to"),
        ):
            site.command("quarantine", command, "orders", "--key", id, *options)
        site.drain()
        site.command("quarantine", "list", "orders")

    def migrate(self):
        write_files(self.site.root / "plain", stream("prices", PREVIOUS, major=2))
        self.site.command("apply")
        for again in ("disk", "journal"):
            self.send("prices", f"{again}-old", 10, again=again)
            self.send("prices", f"{again}-new", writer=NET, net=20, again=again)

    def stop_connectors_in_mid_walk(self):
        """`walk` is in its only pass. `poll` is in its second, and remembers the rows of its look-back."""
        api = self.site.api
        api.rows["/walk"] = [{"id": f"walk-{n:02}", "amount": n, "revision": 0} for n in range(14)]
        polled = [{"id": f"poll-{n:02}", "amount": n, "revision": n} for n in range(16)]
        api.rows["/poll"], api.pages = polled[:5], 2
        self.site.drain("connectors", status=3)
        api.rows["/poll"] = polled
        self.site.drain("connectors,gate", status=3)

    def breach(self):
        self.site.drain("monitor")
        self.site.command("ack", "orders")

    @contextmanager
    def inboxes_blocked(self, *names):
        """An open transaction keeps the worker from reading what it forwards."""
        settings = {"transactional.id": "blocker", "transaction.timeout.ms": 600_000}
        producer = Producer({"bootstrap.servers": self.site.env.bootstrap, **settings})
        producer.init_transactions(30)
        producer.begin_transaction()
        for name in names:
            for partition in 0, 1:
                producer.produce(f"{name}.inbox", b"aborted", partition=partition)
        producer.flush(30)
        yield
        producer.abort_transaction(30)

    def leave_work_undone(self):
        """Each `flying` id goes to both partitions: one copy is judged, and the other is forwarded."""
        site = self.site
        with self.inboxes_blocked("orders", "clicks", "daily", "near"), site.running():
            for partition in 0, 1:
                for name in "orders", "clicks", "daily":
                    self.send(name, "flying-twice", partition=partition)
            for number in range(6):
                self.send("orders", f"flying-{number}", writer=[OWN, None][number % 2])
                self.send("clicks", f"flying-{number}", key=f"random-{number}")
                self.send("daily", f"flying-{number}", key=None, day=date(2026, 6, 1 + number))
            for number in range(4):
                self.send("riders", f"flying-rider-{number}", lat=10.0 * number, lon=5.0, time=NOON)
                self.send("drivers", f"flying-driver-{number}", lat=10.0 * number, lon=5.0, time=NOON)

            def all_read():
                now = site.command("status")
                return now["joins"]["near"]["received"] == 12 and not any(
                    one["lag"] for one in now["streams"].values()
                )

            eventually(all_read)
        site.command("quarantine", "replay", "orders", "--key", "queued", "--set", "amount=ABS(amount)")
        self.send("orders", "unread")
        self.send("payments", "skipped", account="skipped", state="new")
        site.command("seek", "payments", "latest", "--reason", "a bad batch")
        site.command("pause", "payments", "--reason", "an audit")
        self.send("payments", "paused", account="paused", state="new")

    def govern(self):
        """One rollout has succeeded. The executor of a second was killed in its canary step."""
        site, folder = self.site, self.site.root / "governed"
        ann, bob = site.key("ann"), site.key("bob")
        policy = POLICY.format(ann=Path(f"{ann}.pub").read_text(), bob=Path(f"{bob}.pub").read_text())
        toml = TOML.format(prefix="governed.")
        write_files(folder, {"headrace.toml": toml, "ops/policy.yaml": policy} | stream("events"))

        def command(*arguments):
            return site.command(*arguments, within="governed")

        def approved(most):
            rule = (
                f"      - {{name: revision, logicalType: integer, logicalTypeOptions: {{maximum: {most}}}}}\n"
            )
            write_files(folder, stream("events", contract=rule))
            id = command("change", "propose", "--key", ann, "--reason", f"At most {most}")["id"]
            command("change", "approve", id, "--key", bob)
            return id

        def acknowledged(id):
            return any(
                "acknowledge" in str(one) for one in command("audit", "log", "--proposal", id)["events"]
            )

        pin = command("change", "init", "--key", ann)["pin"]
        write_files(folder, {"headrace.toml": f'{toml}pin = "{pin}"\n'})
        with site.running("governed"):
            first = approved(100)
            with site.traffic("governed.events.raw", lambda n: site.avro({"id": str(n), "amount": 1}, OWN)):
                command("change", "execute", first, "--key", bob)
            eventually(lambda: not command("status")["streams"]["events"]["lag"])
            second = approved(50)
            with site.process("change", "execute", second, "--key", bob, within="governed"):
                eventually(lambda: acknowledged(second))

    def report(self):
        command = self.site.command
        return {
            "status": command("status"),
            "quarantine": command("quarantine", "list", "orders"),
            "notes": command("audit", "log"),
            "changes": command("change", "list", within="governed"),
            "events": command("audit", "log", within="governed"),
            "head": command("audit", "head", within="governed"),
            "api": self.site.api.rows,
        }


def pack(root, archive):
    def portable(entry):
        """RocksDB's own log names the directory."""
        name = Path(entry.name).name
        unwanted = name.startswith("LOG") or name == "__pycache__"
        return None if unwanted else entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        for name in ("reported.json", "plain", "governed", LOGS):
            tar.add(root / name, name, filter=portable)
    with tarfile.open(archive) as tar:
        named = [one.name for one in tar if one.isfile() and bytes(root) in tar.extractfile(one).read()]
    assert not named, f"these files name the folder that they were written in: {named}"


def write(archive):
    with tempfile.TemporaryDirectory() as folder:
        with deployed(root := Path(folder), clean_stop=True) as site:
            script = Script(site)
            script.set_up()
            script.accept()
            script.change_rows()
            script.quarantine()
            script.migrate()
            script.stop_connectors_in_mid_walk()
            script.breach()
            script.leave_work_undone()
            script.govern()
            (root / "reported.json").write_text(json.dumps(script.report(), indent=1))
        pack(root, archive)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
