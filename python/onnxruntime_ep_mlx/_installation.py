"""Finds the native libraries, and explains how to repair an installation that cannot work."""

import ctypes
import functools
import sys
from importlib import metadata
from pathlib import Path

DISTRIBUTION = "onnxruntime-ep-mlx-cpp"

_RUST_DISTRIBUTION = "onnxruntime-ep-mlx"
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"

# Every MLX back end unpacks to the same files. The values are the extras that install them.
_MLX_BACKENDS = {"mlx-cpu": "[cpu]", "mlx-cuda-13": "[cuda]", "mlx-metal": "", "mlx-cuda-12": "[cuda]"}


def _installed(name: str) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name)), None)


def _needed_mlx_version() -> str:
    pin = next(line for line in metadata.requires(DISTRIBUTION) or [] if line.startswith("mlx-"))
    return pin.split("==")[1].split(";")[0].strip()


def _repair(problem: str, remove: list[str], extra: str) -> RuntimeError:
    uninstall = f"pip uninstall -y {' '.join(remove)} && " if remove else ""
    return RuntimeError(f'{problem}. Run: {uninstall}pip install "{DISTRIBUTION}{extra}"')


def plugin_path() -> Path:
    return Path(__file__).with_name(f"libonnxruntime_mlx_ep{_SUFFIX}")


@functools.cache
def load_mlx() -> str:
    """Load MLX from wherever pip put it, so that the plugin finds it. Return its distribution's name."""
    found = {name: dist for name in _MLX_BACKENDS if (dist := _installed(name))}
    if _installed(_RUST_DISTRIBUTION):
        problem = f"{_RUST_DISTRIBUTION} is installed under the same import name"
        raise _repair(problem, [_RUST_DISTRIBUTION, DISTRIBUTION], _MLX_BACKENDS[next(iter(found), "mlx-cpu")])
    if not found and sys.platform == "darwin":
        raise _repair("MLX is not installed", [], "")
    if not found:
        raise _repair("MLX is not installed (for an NVIDIA GPU, write [cuda] for [cpu])", [], "[cpu]")

    name, dist = list(found.items())[-1]
    extra = _MLX_BACKENDS[name]
    if len(found) > 1:
        raise _repair(f"{' and '.join(found)} overwrite each other's files", list(found), extra)
    if dist.version != _needed_mlx_version() or name == "mlx-cuda-12":
        needed = f"{name.replace('12', '13')} {_needed_mlx_version()}"
        raise _repair(f"{name} {dist.version} is installed, but the provider needs {needed}", [name], extra)
    try:
        ctypes.CDLL(str(dist.locate_file(f"mlx/lib/libmlx{_SUFFIX}")))
    except OSError as error:
        if "libcuda.so" in str(error):
            problem = "No NVIDIA driver was found. Install driver 580 or newer, or switch to the CPU"
            raise _repair(problem, [name], "[cpu]") from error
        raise _repair(f"MLX does not load: {error}", [name], extra) from error
    return name
