import json

import pytest
from click.testing import CliRunner

from headrace.cli.main import main
from headrace.governance import canary
from tests.governance.driver import key


@pytest.fixture
def headrace(deployment, monkeypatch):
    monkeypatch.chdir(deployment.root)
    monkeypatch.setattr(canary, "_ACK_MS", 3_000)

    def invoke(*arguments, by=None, status=0):
        options = ["--env", "test", *(["--key", str(key(by).file)] if by else [])]
        result = CliRunner().invoke(main, [*arguments, *options], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke
