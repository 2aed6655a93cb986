"""Completion, by the scripts that `headrace completion` prints, in real shells."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.kafka_workspace import REPOSITORY

BASH = """
eval "$(headrace completion bash)"
function=$(complete -p headrace | sed -E 's/.* -F ([^ ]+) .*/\\1/')
for line in "$@"; do
  read -ra COMP_WORDS <<< "$line"
  [[ $line == *" " ]] && COMP_WORDS+=("")
  COMP_CWORD=$((${#COMP_WORDS[@]} - 1)) COMPREPLY=()
  "$function" headrace
  echo "${COMPREPLY[*]}"
done
"""
FISH = """
headrace completion fish | source
for line in $argv
  echo (complete --do-complete $line | cut -f1)
end
"""
# Outside the line editor zsh has no compadd, so this one prints what it is given.
ZSH = """
autoload -U compinit && compinit -D -u
eval "$(headrace completion zsh)"
compadd() { print -rn -- ${(P)@[-1]} }
for line in "$@"; do
  words=("${(@s: :)line}") && CURRENT=$#words
  $_comps[headrace]
  print
done
"""
NAMES = {"headrace tail ": "drivers orders", "headrace status --env p": "prod"}


@pytest.fixture
def shell(tmp_path):
    files = {
        "pipelines/orders.yaml": "contract: a",
        "pipelines/drivers.YML": "not: [yaml",
        "pipelines/near.yaml": "\ufeffjoin: {}",
        "pipelines/$(touch x).yaml": "",
        "connectors/api.yaml": "",
        "headrace.toml": '\ufeff[env.prod]\r\nbootstrap = "${UNSET}"\r\n[env.stage.kafka]\r\n',
        "bin/headrace": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m headrace "$@"\n',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/headrace").chmod(0o755)
    own = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": str(REPOSITORY / "src")}

    def run(*command, **variables):
        variables = {**os.environ, **own, "HOME": str(tmp_path), **variables}
        return subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True
        )

    return run


def test_bash_completes_commands_options_streams_connectors_and_environments(shell, tmp_path):
    expected = NAMES | {
        "headrace qu": "quarantine",
        "headrace quarantine replay o": "orders",
        "headrace apply orders ": "drivers near",
        "headrace apply --dr": "--dry-run",
        "headrace connector reset ": "api",
        "headrace run --env ": "local prod stage",
    }
    done = shell("bash", "-c", BASH, "bash", *expected)
    assert (done.stdout.splitlines(), done.stderr) == (list(expected.values()), "")
    (tmp_path / "headrace.toml").write_text("[env")
    assert shell("bash", "-c", BASH, "bash", "headrace run --env ").stdout == "local\n"


@pytest.mark.parametrize(
    "command", [("zsh", "-f", "-c", ZSH, "zsh"), ("fish", "-c", FISH)], ids=["zsh", "fish"]
)
def test_other_shells_complete_names_too(shell, command):
    if not shutil.which(command[0]):
        pytest.skip(f"there is no {command[0]}")
    assert shell(*command, *NAMES).stdout.splitlines() == list(NAMES.values())


@pytest.mark.parametrize(("words", "index"), [("headrace ", "1"), ("headrace quarantine list ", "3")])
def test_completing_loads_no_heavy_library(shell, words, index):
    asking = {"_HEADRACE_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": index}
    done = shell("headrace", **asking, PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout and "click" in loaded
    assert not loaded & {"polars", "pydantic", "confluent_kafka", "numpy", "ruamel.yaml"}
