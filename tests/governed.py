"""A governed site, with people who act on it."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import replace

from headrace.client.audit_log import AuditLog
from headrace.cluster import Cluster
from headrace.governance.events import Expectation
from headrace.ops.change.deciding import approve
from headrace.ops.change.founding import init
from headrace.ops.change.proposing import propose
from headrace.ops.rollout.executing import execute
from tests.council import ONE, key, policy
from tests.site import eventually

CONTRACT = "contracts/events.odcs.yaml"


def settled(site, received, name="events"):
    def books():
        now = site.status(name)
        return now if now["received"] == received and not now["in_flight"] else None

    return eventually(books)


class Governed:
    def __init__(self, site, rollout="minRecords: 20", rules=ONE):
        self.site, self.log, self.numbers = site, AuditLog(site.cluster), itertools.count()
        (site.root / "ops").mkdir(exist_ok=True)
        (site.root / "ops/policy.yaml").write_text(policy(f"{rules}\nrollout: {{{rollout}}}"))
        pin = init(site.workspace, self.log, key("ann"))
        with (site.root / "headrace.toml").open("a") as toml:
            toml.write(f'pin = "{pin}"\n')
        site.env = replace(site.env, pin=pin)

    def edit(self, old, new, file=CONTRACT):
        text = (self.site.root / file).read_text()
        assert old in text
        (self.site.root / file).write_text(text.replace(old, new))

    def approved(self, **expect):
        id = propose(self.site.workspace, self.log, key("ann"), expect=Expectation(**expect))
        return approve(self.log, id, key("bob"))

    def execute(self, id, log=None):
        return execute(log or AuditLog(Cluster(self.site.env)), id, key("cat"))

    def proposal(self, id):
        return self.log.book().proposals[id]

    @contextmanager
    def traffic(self, records_of, name="events", **options):
        """Sends `records_of(number)` for one number after another, and collects them."""
        stop, sent = threading.Event(), []

        def send():
            while not stop.wait(0.2):
                records = [one for _ in range(24) for one in records_of(next(self.numbers))]
                size = len(records) // 24
                self.site.send(records, name, partition=lambda index, size=size: index // size % 4, **options)
                sent.extend(records)

        (thread := threading.Thread(target=send)).start()
        try:
            yield sent
        finally:
            stop.set()
            thread.join()
