"""Keeping a worker from judging by other versions than those that are applied."""

import math
import time

from headrace.client.catalog import Catalog, lately
from headrace.client.manifest import HEARING_SECONDS, retiring
from headrace.contracts.stream import Stream
from headrace.errors import Blocked, ConfigError


class AppliedVersions:
    """`apply` waits for HEARING_SECONDS, so no record that arrives after it is judged by older files."""

    def __init__(self, stream: Stream, catalog: Catalog) -> None:
        applied = catalog.get(stream.name)
        self._catalog, self._name, self._retiring = catalog, stream.name, retiring(stream)
        self._served = {applied.of(one).topics.validated for one in stream.versions}
        if (applied.served, applied.previous) != (self._served, self._retiring):
            raise ConfigError(
                f"{stream.name}: its versions, or when one retires, are not as applied; "
                "update the workspace, or run `headrace apply`"
            )
        self._masking = [one for one in stream.versions if one.mask]
        self._asked, self._outdated = -math.inf, False

    def require_current(self, *, idle: bool = False) -> None:
        """Call it after a batch was read. An outdated worker would leave a gap in one version's topic.

        With no records to judge, an older answer will do. It does not count for the next batch.
        """
        if idle:
            with lately():
                self._ask()
        elif (now := time.monotonic()) - self._asked >= HEARING_SECONDS:
            self._ask()
            self._asked = now
        if self._outdated:
            raise Blocked(
                "another version, retirement date or mask was applied; restart this worker with its files"
            )

    def _ask(self) -> None:
        applied = self._catalog.get(self._name)
        self._outdated = bool(applied.served - self._served) or applied.previous not in (None, self._retiring)
        for version in self._masking:  # It would show a field that has become personal.
            if (masked := applied.of(version).masked) and masked.personal - version.contract.personal:
                self._outdated = True
