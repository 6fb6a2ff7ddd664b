"""Install the header-only build dependencies from conda-forge: fetch_headers.py PREFIX."""

import asyncio
import os
import sys

import rattler

# Built against API 24, the plugin loads in every later ONNX Runtime. None of these is linked.
PACKAGES = {
    "onnxruntime-cpp": "1.24.* *cpu",
    "libhwy": "1.4.*",
    "fmt": "12.*",
    "nlohmann_json": "3.*",
    "unordered_dense": "4.*",
}


async def fetch(prefix: str) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"{name} {version}" for name, version in PACKAGES.items()],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    wanted = [record for record in records if record.name.normalized in PACKAGES]
    await rattler.install(wanted, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1]))
    # rattler's worker threads can crash the interpreter while it shuts down.
    os._exit(0)
