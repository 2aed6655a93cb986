"""The manual: its commands run as they are printed, and its links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from headrace.cli.main import main
from headrace.local.stack import Stack

REPOSITORY = Path(__file__).resolve().parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(text, language):
    return [body for kind, body in _BLOCK.findall(text) if kind == language]


def typed(commands, folder):
    """What a shell prints for them, with runs of spaces made one."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = subprocess.run(
        ["bash", "-ec", "".join(commands)],
        cwd=folder,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return " ".join(run.stdout.split())


def tutorial(heading):
    return (REPOSITORY / "docs/tutorial.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.broker
def test_the_readme_takes_a_newcomer_to_validated_records(tmp_path):
    making, starting = blocks(PAGES[0].read_text(), "sh")
    planned = typed([making.replace("make ", "make --dry-run ")], REPOSITORY)
    assert "headrace demo" in planned and "pytest" in planned
    try:
        printed = typed([starting], tmp_path)
    finally:
        Stack(tmp_path / "shop").down()
    assert '"event_id": "e-1"' in printed and "minimum" in printed


@pytest.mark.broker
def test_the_tutorial_takes_a_file_to_a_validated_stream_and_prints_what_it_shows(tmp_path):
    text = tutorial("From a file")
    try:
        printed = typed(blocks(text, "sh"), tmp_path)
    finally:
        Stack(tmp_path / "mobility").down()
    for line in "".join(blocks(text, "text")).splitlines():
        assert " ".join(line.split()) in printed


def test_the_tutorial_takes_an_existing_topic_to_a_validated_stream(deployment, tmp_path_factory):
    text, folder, env = tutorial("From a topic"), tmp_path_factory.mktemp("shop"), deployment.env
    topic = deployment.create_topic("shop.orders", 2)
    with deployment.producer() as producer:
        for number in range(20):
            producer.produce(topic, json.dumps({"order_id": f"A-{number}", "total": number}), partition=0)
    (toml,) = blocks(text, "toml")
    toml = toml.replace("kafka.example.com:9092", env.bootstrap)
    toml = toml.replace("http://registry.example.com:8081", env.registry.url)
    (folder / "headrace.toml").write_text(f'{toml}prefix = "{env.prefix}"\n')
    printed = typed([block.replace("shop.orders", topic) for block in blocks(text, "sh")], folder)
    assert '{"order_id": "A-19", "total": 19}' in printed
    assert "mode: observe" in (folder / "pipelines/orders.yaml").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_and_option_that_a_page_shows_exists(page):
    shown = "".join(body for _, body in _BLOCK.findall(page.read_text()))
    for line in re.findall(r"^(?:\$ )?headrace (.*)", shown, re.MULTILINE):
        words, command = shlex.split(line.rstrip("\\"), comments=True), main
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        known = {name for one in command.params for name in one.opts + one.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= known, line


def test_the_reference_names_every_command():
    reference = (REPOSITORY / "docs/commands.md").read_text()
    assert [name for name in main.list_commands(None) if not re.search(f"`{name}[ `]", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
