"""One worker on the demo's data, and one browser."""

import json
import os
import re
import subprocess
import uuid
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from headrace.config.settings import load_environment
from headrace.demo import shop
from headrace.demo.files import write_workspace
from headrace.demo.partner import serve_partner
from headrace.ops.console.access import running_consoles
from headrace.ops.monitor.watch import judge_once
from tests.kafka_workspace import KafkaWorkspace, eventually
from tests.programs import program

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def served(stack, tmp_path_factory):
    root = tmp_path_factory.mktemp("console")
    write_workspace(root)
    deployment = KafkaWorkspace(
        root, replace(load_environment(stack.root, "local"), prefix=f"t{uuid.uuid4().hex[:8]}.")
    )
    with serve_partner(root), (root / "log").open("w") as log:
        deployment.apply()
        options = (
            "--only",
            "gate,connectors,console",
            "--console",
            "0",
            "--metrics",
            "0",
            "--log-format",
            "json",
        )
        deployment.spawn("-m", "headrace", "run", *options, stdout=log, stderr=subprocess.STDOUT)
        try:
            orders = deployment.workspace.stream("orders")
            sent = shop.send_orders(orders, deployment.catalog).total() + 2 * shop.send_from_broken_build(
                orders, deployment.catalog
            )
            shop.send_drivers(deployment.workspace.stream("drivers"), deployment.catalog)
            eventually(
                lambda: (
                    (now := deployment.status("orders"))["received"] == sent + 500 and not now["in_flight"]
                )
            )
            judge_once(deployment.workspace, deployment.env)
            (note,) = running_consoles(root, "test")
            lines = lambda: [json.loads(line) for line in (root / "log").read_text().splitlines()]  # noqa: E731
            metrics = re.search(r"metrics are at (\S+)/metrics", str(lines()))[1]
            headers = {"Authorization": f"Bearer {note.tokens.operator}"}
            with httpx.Client(base_url=note.url, headers=headers, timeout=60, trust_env=False) as api:
                yield SimpleNamespace(deployment=deployment, note=note, api=api, metrics=metrics, log=lines)
        finally:
            deployment.close()


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    """A script's error, or a breach of the content security policy, fails the test."""
    page, faults = browser.new_page(viewport={"width": 1360, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
    yield page
    page.context.close()
    assert not faults


@pytest.fixture
def look(page):
    """Checks that the page fits a phone. With SCREENSHOTS=DIR, it leaves pictures there."""

    def look(name):
        for width, scheme in (390, "dark"), (1360, "light"):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            if folder := os.environ.get("SCREENSHOTS"):
                page.emulate_media(color_scheme=scheme)
                whole = not page.locator("dialog").count()
                page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=whole)

    return look
