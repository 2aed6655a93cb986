"""The campaign's workspace, and the commands that an operator runs in it."""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from chaos.services import Services, crash_report, variables
from chaos.waiting import Overdue, pause, within

log = logging.getLogger(__name__)

SESSION_SECONDS = 5
TRANSACTION_SECONDS = 8

_ENVIRONMENT = """\
[env.chaos]
bootstrap = "{services.proxied}"
registry = "{services.registry}"
redis = "{services.redis}"
consumer = {{"session.timeout.ms" = {session}000}}
producer = {{"transaction.timeout.ms" = {transaction}000}}
"""
_CONNECTOR = """\
stream: drivers
url: {url}
items: drivers
paging: {{style: token, path: next, param: cursor}}
"""


class CommandFailed(Exception):
    def __init__(self, message: str, status: int, printed: str) -> None:
        super().__init__(message)
        self.status, self.printed = status, printed


class Site:
    def __init__(self, root: Path, services: Services, api: str) -> None:
        self.root = root
        shutil.copytree(Path(__file__).parent / "workspace", root)
        (root / "connectors").mkdir()
        (root / "connectors/fleet.yaml").write_text(_CONNECTOR.format(url=api))
        (root / "headrace.toml").write_text(
            _ENVIRONMENT.format(services=services, session=SESSION_SECONDS, transaction=TRANSACTION_SECONDS)
        )

    def run(self, *arguments: str, seconds: float = 180, root: Path | None = None) -> Any:
        """Gives what `headrace ... --json` prints. Kills the command when its time is up."""
        pause(0)
        named = f"headrace {' '.join(arguments)}"
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", "headrace", *arguments, "--json"],
                cwd=root or self.root,
                env=variables(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            try:
                ended = within(seconds, lambda: process.poll() is not None)
            finally:
                process.kill()
                status = process.wait()
            output.seek(0), errors.seek(0)
            printed, complaint = output.read(), errors.read()
        told = (" ".join(text.split())[-2000:] for text in (printed, complaint))
        log.debug("`%s` exited with %s: %s %s", named, status, *told)
        if not ended:
            raise Overdue(f"waited {seconds:.0f} s for `{named}`")
        if status:
            cause = crash_report(complaint) if status < 0 else complaint[-500:].strip()
            raise CommandFailed(f"`{named}` exited with {status}: {cause}", status, printed)
        return json.loads(printed)

    def insist(self, *arguments: str, seconds: float = 180, root: Path | None = None) -> Any:
        """Runs a command again while a service is out of reach."""
        for _ in range(10):
            try:
                return self.run(*arguments, seconds=seconds, root=root)
            except CommandFailed as error:
                if error.status != 3:
                    raise
            pause(2)
        return self.run(*arguments, seconds=seconds, root=root)
