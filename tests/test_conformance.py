"""ONNX's own node tests on numeric tensors, with no fallback."""

import re
import warnings
from ctypes.util import find_library
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from harness import RUNS, run, session


def is_numeric(value):
    return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type != onnx.TensorProto.STRING


with warnings.catch_warnings(action="ignore"):
    CASES = [
        case
        for case in collect_testcases(None)
        if all(map(is_numeric, [*case.model.graph.input, *case.model.graph.output]))
    ]

LINES = Path(__file__).with_name("conformance_failures.txt").read_text().splitlines()
KNOWN_FAILURES = dict(line.split(": ", 1) for line in LINES if line and not line.startswith("#"))


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_loadable(model):
    """ONNX Runtime's CPU provider may lack a kernel, but it must know the opset and the operators."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        return "NOT_IMPLEMENTED" in str(error)
    return True


def assert_matches(actual, expected, case):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", case.name):
        # A float out of range is undefined, and what these cases expect of it varies with ml_dtypes.
        source, limits = as_array(case.data_sets[0][0][0]), ml_dtypes.iinfo(actual.dtype)
        actual, expected = (x[(source >= limits.min) & (source <= limits.max)] for x in (actual, expected))
    if actual.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
        return
    # ONNX's own runner allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def check_case(case, backend):
    # ONNX Runtime makes an initializer of every Constant, so a model of nothing else has no node to place.
    ours = session(case.model, backend, whole=any(node.op_type != "Constant" for node in case.model.graph.node))
    for inputs, outputs in case.data_sets:
        feeds = dict(zip((value.name for value in case.model.graph.input), map(as_array, inputs), strict=True))
        for _ in range(RUNS if backend["device"] == "gpu" else 1):
            for actual, expected in zip(run(ours, feeds), outputs, strict=True):
                assert_matches(actual, as_array(expected), case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, tuned):
    if "image_decoder" in case.name and not (find_library("lept") or find_library("leptonica")):
        pytest.skip("Leptonica is not installed")
    excuse = KNOWN_FAILURES.get(case.name) or KNOWN_FAILURES.get(f"{tuned['device']} {case.name}")
    try:
        check_case(case, tuned)
    except Exception:
        if not is_loadable(case.model):
            pytest.skip("this ONNX Runtime cannot load the model")
        if excuse:
            pytest.xfail(excuse)
        raise
    assert not excuse, "it passes now; take it off the list"
