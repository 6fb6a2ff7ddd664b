"""Weights come from wherever ONNX Runtime can load them, and outlive their source."""

import gc

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from harness import Graph, Random, assert_close, f64, weight
from onnxruntime_ep_mlx import EP_NAME

FACTOR = weight((300, 400))


def saved_with_external_data(folder, padding=0):
    g = Graph()
    model = g.model(g.MatMul(Random((2, 300)), FACTOR))
    (folder / "weights").write_bytes(bytes(padding) + FACTOR.tobytes())
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights", padding, FACTOR.nbytes)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def load(source, options, backend):
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(source, options, providers=[(EP_NAME, backend)], enable_fallback=0)


def assert_multiplies(session):
    gc.collect()
    x = weight((2, 300))
    assert_close(session.run(None, {"v0": x})[0], x.astype(f64) @ FACTOR, roundings=2)


@pytest.mark.parametrize("padding", [0, 1, 12])
def test_external_file_at_any_offset_then_deleted(padding, tmp_path, backend):
    session = load(saved_with_external_data(tmp_path, padding), ort.SessionOptions(), backend)
    (tmp_path / "weights").unlink()
    assert_multiplies(session)


def test_external_file_then_overwritten(tmp_path, backend):
    session = load(saved_with_external_data(tmp_path), ort.SessionOptions(), backend)
    (tmp_path / "weights").write_bytes(bytes(FACTOR.nbytes))
    assert_multiplies(session)


@pytest.mark.parametrize("as_file", [False, True])
def test_callers_memory_then_overwritten(as_file, tmp_path, backend):
    memory, options = FACTOR.copy(), ort.SessionOptions()
    value = ort.OrtValue.ortvalue_from_numpy(memory)
    if as_file:
        options.add_external_initializers_from_files_in_memory(["weights"], [memory], [memory.nbytes])
    else:
        options.add_external_initializers(["v1"], [value])
    session = load(saved_with_external_data(tmp_path).read_bytes(), options, backend)
    memory[:] = np.nan
    assert_multiplies(session)
