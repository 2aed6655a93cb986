"""`python -m headrace.local.conda SPEC PREFIX` installs a package of conda-forge, or prints why not.

This is a process of its own because rattler's threads can abort an interpreter that is shutting down.
"""

import asyncio
import os
import sys

import rattler


async def install(spec: str, prefix: str) -> None:
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except BaseException as error:  # rattler's errors and panics share no other base
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
