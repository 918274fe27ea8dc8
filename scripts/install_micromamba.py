"""Installs conda-forge's micromamba in the folder that is named. It needs py-rattler."""

import asyncio
import sys

import rattler


async def install(prefix: str) -> None:
    records = await rattler.solve(["conda-forge"], ["micromamba>=2"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
