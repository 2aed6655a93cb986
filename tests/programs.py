"""Programs that some tests need, and that a developer may not have."""

import os
import shutil

import pytest


def program(name):
    """Its path. Where it is missing the test is skipped, but in CI it fails."""
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(
        f"{name} is not on PATH; install it to run this test"
    )
