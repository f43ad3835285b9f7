"""Installs Python 3.9 from conda-forge into the given folder."""

import asyncio
import sys

import rattler


async def install(prefix: str) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["python 3.9.*"], virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


asyncio.run(install(sys.argv[1]))
