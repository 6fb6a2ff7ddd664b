"""The Python package, in fresh processes where that matters."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
import pytest

import onnxruntime_ep_mlx as ep
from harness import Graph, Random, assert_close, i64, weight
from onnxruntime_ep_mlx import _installation


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120)


def test_names_need_no_setup():
    result = python(
        "import onnxruntime_ep_mlx as m\n"
        "print(m.EP_NAME, m.ep_name(), m.get_ep_name(), *m.get_ep_names())\n"
        "print(m.version(), m.vendor())\n"
        "print(m.library_path(), m.get_library_path(), sep='\\n')"
    )
    names, product, path, same_path = result.stdout.splitlines()
    device = next(device for device in ort.get_ep_devices() if device.ep_name == ep.EP_NAME)
    assert names.split() == ["MLXExecutionProvider"] * 4
    assert product.split() == [device.ep_metadata["version"], device.ep_vendor]
    assert path == same_path
    assert Path(path).is_file()


def test_registering_again_and_appending():
    ep.register_execution_provider_library()
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    ep.append_to_session_options(options, {"allow_tf32": False})
    g = Graph()
    session = ort.InferenceSession(g.model(g.Neg(Random((3,)))).SerializeToString(), options)
    assert session.get_providers()[0] == ep.EP_NAME
    assert_close(session.run(None, g.feeds())[0], -g.feeds()["v0"])


def test_exit_is_clean_with_a_live_session_after_an_error(backend, tmp_path):
    g = Graph()
    model = g.model(g.CumSum(g.Gather(weight((300, 400)), Random((2,), i64)), 0))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    result = python(
        "import sys, numpy, onnxruntime, onnxruntime_ep_mlx as m\n"
        "m.register_execution_provider_library()\n"
        "onnxruntime.set_default_logger_severity(4)\n"
        f"session = onnxruntime.InferenceSession(sys.argv[1], providers=[(m.EP_NAME, {backend})])\n"
        "for index in 1, 2, 3, 4, 300:\n"
        "    try: session.run(None, {'v1': numpy.array([0, index])})\n"
        "    except Exception: print('refused', index)",
        os.fspath(tmp_path / "model.onnx"),
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "refused 300\n", "")


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        ({}, "MLX is not installed.*Run: pip install"),
        ({"mlx-cpu": "0.31.0"}, r"needs mlx-cpu 0\.32\.5\. Run: pip uninstall -y mlx-cpu && pip install .*\[cpu\]"),
        ({"mlx-cpu": "0.32.5", "mlx-cuda-13": "0.32.5"}, "overwrite.*pip uninstall -y mlx-cpu mlx-cuda-13"),
        ({"mlx-cpu": "0.32.5", "onnxruntime-ep-mlx": "0.31.1"}, "same import name.*uninstall -y onnxruntime-ep-mlx "),
    ],
)
def test_a_broken_installation_names_its_repair(installed, message, monkeypatch):
    found = {name: SimpleNamespace(version=version) for name, version in installed.items()}
    monkeypatch.setattr(_installation, "_installed", found.get)
    with pytest.raises(RuntimeError, match=message):
        _installation.load_mlx.__wrapped__()
