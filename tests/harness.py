"""Builds small models, runs them on the provider with no fallback, and compares them with a reference."""

import ctypes
import json
import os
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnxruntime_ep_mlx import EP_NAME, append_to_session_options, default_device

f16, bf16, f32, f64 = (np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
i8, i16, i32, i64, u8, u16, u32, u64 = (np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
boolean = np.dtype(bool)
FLOATS = (f32, f16, bf16, f64)
INTEGERS = (i8, i16, i32, i64, u8, u16, u32, u64)

# Relative to the larger of each value and the output's typical size: two roundings for the half types.
TOLERANCE = {f16: 2e-3, bf16: 1.6e-2, f32: 1e-5, f64: 1e-12}

# A GPU records a signature on its third run and replays it from then on. Later it times its products.
RUNS = 4
RUNS_UNTIL_TUNED = 34

OPERATORS = {schema.name for schema in get_all_operator_schema()}
OTHER_OPSETS = {"com.microsoft": 1, "ai.onnx.ml": 3}

# Every row of the tables that have been imported.
CASES = []
HAS_GPU = default_device() == "gpu"
BACKENDS = {
    name: {"device": name[:3], "backend": "plain" if "plain" in name else "tuned"}
    for name in os.environ.get("ORTMLX_BACKENDS", "cpu,cpu-plain" + ",gpu,gpu-plain" * HAS_GPU).split(",")
}


@dataclass(frozen=True)
class Random:
    """A graph input that gets new values on every run."""

    shape: tuple
    dtype: np.dtype = f32
    low: float = -3
    high: float = 3

    def draw(self, rng):
        if self.dtype in FLOATS:
            return np.asarray(rng.uniform(self.low, self.high, self.shape)).astype(self.dtype)
        if self.dtype == boolean:
            return np.asarray(rng.random(self.shape) < 0.5)
        low = max(self.low, np.iinfo(self.dtype).min)
        return np.asarray(rng.integers(low, self.high, self.shape, self.dtype, endpoint=True))


@dataclass(frozen=True)
class Given:
    """A graph input with chosen values."""

    value: np.ndarray
    shape = property(lambda self: self.value.shape)
    dtype = property(lambda self: self.value.dtype)

    def draw(self, _):
        return self.value


def given(values, dtype=f32):
    with np.errstate(over="ignore"):
        return Given(np.array(values, dtype))


def weight(shape, dtype=f32, low=-1, high=1):
    """A random initializer."""
    return Random(shape, dtype, low, high).draw(np.random.default_rng([*shape, 7]))


class Graph:
    """Adds nodes by calling them: g.Add(x, 1.0). Arrays, lists and numbers become initializers."""

    def __init__(self, opset=21):
        self.opset, self.nodes, self.inputs, self.initializers = opset, [], {}, []

    def value(self, source):
        if source is None or isinstance(source, str):
            return source or ""
        name = f"v{len(self.inputs) + len(self.initializers)}"
        if isinstance(source, Random | Given):
            self.inputs[name] = source
        else:
            array = np.asarray(source, f32 if isinstance(source, float) and type(source) is float else None)
            self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            name = f"{op}_{len(self.nodes)}"
            results = [f"{name}_{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op, [self.value(x) for x in inputs], results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs, with_shapes=False):
        """Leaves all shapes open, so that they are the provider's to work out and to check."""
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(source.dtype), source.shape if with_shapes else None
            )
            for name, source in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.initializers)
        opsets = {"": self.opset} | {node.domain: OTHER_OPSETS[node.domain] for node in self.nodes if node.domain}
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*item) for item in opsets.items()], ir_version=10
        )

    def feeds(self, seed=0):
        rng = np.random.default_rng(seed)
        return {name: source.draw(rng) for name, source in self.inputs.items()}


def _session(model, providers, optimise, **entries):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 2
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", str(int(value)))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=providers, enable_fallback=0)


def partitions(session):
    return [part for part in session.get_provider_graph_assignment_info() if part.ep_name == EP_NAME]


def session(model, backend, optimise=False, whole=True):
    """A session of the provider; if `whole`, one that runs the entire model as a single partition."""
    entries = {"record_ep_graph_assignment_info": True, "disable_cpu_ep_fallback": whole}
    result = _session(model, [(EP_NAME, backend)], optimise, **entries)
    if whole:
        assert len(partitions(result)) == len(result.get_provider_graph_assignment_info()) == 1
    return result


def with_gpu_memory(model, backend):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    append_to_session_options(options, backend | {"memory": "gpu"})
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=0)


def planned(trace):
    """The operations of each plan on a timeline."""
    events = json.loads(trace.read_text())
    return [event.get("args", {}).get("operations", []) for event in events if event["name"] == "plan"]


def cpu_session(model, optimise=False):
    return _session(model, ["CPUExecutionProvider"], optimise)


def _to_value(array):
    """Also for the types that ONNX Runtime cannot exchange with NumPy."""
    tensor = numpy_helper.from_array(np.asarray(array))
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(tensor.dims), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _to_array(value):
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data))


def run(session, feeds):
    """Like session.run, but also for bfloat16 and the narrow types."""
    if not any(
        re.search(r"bfloat16|float[48]|int[24]\)", value.type) for value in session.get_inputs() + session.get_outputs()
    ):
        return session.run(None, feeds)
    return [
        _to_array(value)
        for value in session.run_with_ort_values(None, {name: _to_value(x) for name, x in feeds.items()})
    ]


def _widened(array):
    return array.astype(f32) if array.dtype in (f16, bf16) or "float8" in array.dtype.name else array


def reference(model):
    """ONNX Runtime's CPU provider with half precision widened, or ONNX's evaluator where it has no kernel."""
    wide = onnx.ModelProto.FromString(model.SerializeToString())
    halves = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    for value in wide.graph.input:
        if value.type.tensor_type.elem_type in halves:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    for tensor in wide.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(_widened(numpy_helper.to_array(tensor)), tensor.name))
    for attribute in (attribute for node in wide.graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i in halves:
            attribute.i = onnx.TensorProto.FLOAT
    try:
        runner = cpu_session(wide)
    except NoKernel:
        runner = ReferenceEvaluator(wide)
    return lambda feeds: runner.run(None, {name: _widened(value) for name, value in feeds.items()})


def assert_close(actual, expected, roundings=1):
    """`roundings` scales the tolerance, for a graph that rounds its result several times over."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype not in FLOATS or roundings == 0:
        np.testing.assert_array_equal(_widened(actual), _widened(expected.astype(actual.dtype)))
        return
    with np.errstate(over="ignore"):
        wanted = expected.astype(actual.dtype).astype(f64)
    finite = np.abs(wanted[np.isfinite(wanted)])
    tolerance = TOLERANCE[actual.dtype] * roundings
    typical = np.median(finite[finite > 0]) if finite.any() else 0
    np.testing.assert_allclose(actual.astype(f64), wanted, rtol=tolerance, atol=tolerance * typical)


def check(graph, outputs, backend, expect=None, roundings=1, until_tuned=False):
    """Runs a graph until it is replayed, with new values each time. `expect` maps the inputs to the results."""
    model = graph.model(*outputs)
    ours = session(model, backend)
    theirs = reference(model) if expect is None else lambda feeds: [expect(*map(_widened, feeds.values()))]
    for seed in range(RUNS):
        feeds = graph.feeds(seed)
        if until_tuned and seed == RUNS - 1 and backend["device"] == "gpu":
            stale = graph.feeds()
            for _ in range(RUNS_UNTIL_TUNED - RUNS):
                run(ours, stale)
        for actual, expected in zip(run(ours, feeds), theirs(feeds), strict=True):
            assert_close(actual, expected, roundings)


class Case:
    """One row of an operator table."""

    def __init__(self, op, *inputs, opset=21, outputs=1, expect=None, roundings=1, **attributes):
        self.op, self.graph, self.expect, self.roundings = op, Graph(opset), expect, roundings
        results = getattr(self.graph, op)(*inputs, outputs=outputs, **attributes)
        self.outputs = [results] if outputs == 1 else results
        first = inputs[0] if hasattr(inputs[0], "dtype") else np.asarray(inputs[0])
        self.name = f"{op}{opset}-{first.dtype}-{'x'.join(map(str, first.shape))}"

    def skip_if_unknown(self):
        if self.op not in OPERATORS:
            pytest.skip("this ONNX Runtime does not know the operator")

    def check(self, backend):
        self.skip_if_unknown()
        check(self.graph, self.outputs, backend, self.expect, self.roundings)


def table(cases):
    """Returns the test that checks every case on every back end."""

    cases = list(cases)
    CASES.extend(cases)

    @pytest.mark.parametrize("case", cases, ids=lambda case: case.name)
    def test(case, backend):
        case.check(backend)

    return test
