"""Checks the installation, layer by layer, and names the command that repairs each problem."""

import platform
import shutil
from argparse import Namespace
from collections.abc import Callable
from importlib import metadata
from typing import Any

from rich.console import Console

from .. import EP_NAME, default_device, library_path, version
from .._installation import load_mlx

_PROBE = '<ir_version: 10, opset_import: ["" : 21]> probe (float[2] x) => (float y) { y = MatMul(x, x) }'


def _onnxruntime() -> str:
    names = sorted(set(metadata.packages_distributions().get("onnxruntime", [])))
    if len(names) > 1:
        repair = f"pip uninstall -y {' '.join(names)} && pip install {names[-1]}"
        raise RuntimeError(f"{' and '.join(names)} overwrite each other's files. Run: {repair}")
    try:
        import onnxruntime
    except ImportError as error:
        raise RuntimeError(f"{error}. Run: pip install onnxruntime") from error
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 30):
        raise RuntimeError(f"{onnxruntime.__version__} is older than 1.30. Run: pip install --upgrade onnxruntime")
    return f"{onnxruntime.__version__} with {', '.join(onnxruntime.get_available_providers())}"


def _trial(device: str) -> str:
    import numpy as np
    import onnx.parser

    from .sessions import open_session

    session = open_session(onnx.parser.parse_model(_PROBE), EP_NAME, {"device": device})
    if session.run(None, {"x": np.array([3, 4], np.float32)})[0] != 25:
        raise RuntimeError("a product is wrong. Run: pip install --force-reinstall onnxruntime-ep-mlx-cpp")
    return "runs a model"


def _gpu() -> str:
    return _trial("gpu") if default_device() == "gpu" or shutil.which("nvidia-smi") else "none"


def run(_: Namespace, progress: Callable[[str], None]) -> dict[str, Any]:
    checks: dict[str, Callable[[], str]] = {
        "System": lambda: f"{platform.platform()}, Python {platform.python_version()}",
        "ONNX Runtime": _onnxruntime,
        "MLX": lambda: f"{load_mlx()} {metadata.version(load_mlx())}",
        "Provider": lambda: f"{version()} at {library_path()}",
        "CPU": lambda: _trial("cpu"),
        "GPU": _gpu,
    }
    results = []
    for name, check in checks.items():
        progress(name)
        try:
            results.append({"name": name, "ok": True, "detail": check()})
        except Exception as error:
            results.append({"name": name, "ok": False, "detail": str(error)})
            break
    return {"ok": results[-1]["ok"], "checks": results}


def show(report: dict[str, Any], console: Console) -> None:
    for check in report["checks"]:
        console.print(f"{check['name']:14}{check['detail']}", style=None if check["ok"] else "red", soft_wrap=True)
