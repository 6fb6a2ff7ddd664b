"""Plans follow every change of input, and serve several threads."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from harness import RUNS, Graph, Random, assert_close, f32, f64, given, i64, session, weight


@pytest.mark.parametrize("limit", [1, 2**30])
def test_shapes_come_and_go(limit, backend):
    g = Graph()
    factor = weight((6, 5))
    ours = session(g.model(g.MatMul(Random((1, 6)), factor)), backend | {"cache_limit_bytes": str(limit)})
    rng = np.random.default_rng(0)
    for rows in rng.integers(0, 6, 40):
        x = rng.uniform(-1, 1, (rows, 6)).astype(f32)
        assert_close(ours.run(None, {"v0": x})[0], x.astype(f64) @ factor)


def test_values_that_steer_shapes_are_seen(backend):
    g = Graph()
    ours = session(g.model(g.Reshape(Random((12,)), g.Abs(given([3, 4], i64)))), backend)
    x = np.arange(12, dtype=f32)
    for shape in [(3, 4), (-2, 6), (3, 4), (12, 1)] * 3:
        np.testing.assert_array_equal(ours.run(None, {"v0": np.array(shape), "v1": x})[0], x.reshape(np.abs(shape)))


def test_threads_share_a_session(backend):
    g = Graph()
    factor = weight((64, 64))
    sums = g.MatMul(Random((1, 64)), factor)
    ours = session(g.model(sums, g.ArgMax(sums, axis=1)), backend)

    def work(seed):
        rng = np.random.default_rng(seed)
        for rows in rng.integers(1, 4, 40):
            x = rng.uniform(-1, 1, (rows, 64)).astype(f32)
            y, best = ours.run(None, {"v0": x})
            assert_close(y, x.astype(f64) @ factor)
            np.testing.assert_array_equal(best[:, 0], y.argmax(1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_one_buffer_as_input_and_output(backend):
    g = Graph()
    output = g.Transpose(Random((40, 40)))
    ours = session(g.model(output), backend)
    x = g.feeds()["v0"]
    expected = x.T.copy()
    binding = ours.io_binding()
    binding.bind_cpu_input("v0", x)
    binding.bind_output(output, "cpu", 0, f32, x.shape, x.ctypes.data)
    ours.run_with_iobinding(binding)
    np.testing.assert_array_equal(x, expected)


def test_an_overridden_initializer_is_seen(backend):
    g = Graph()
    model = g.model(g.MatMul(Random((2, 3)), weight((3, 4))))
    model.graph.input.append(onnx.helper.make_tensor_value_info("v1", onnx.TensorProto.FLOAT, (3, 4)))
    ours, x = session(model, backend), g.feeds()["v0"]
    for override in [{}, {"v1": weight((3, 4), low=0)}] * RUNS:
        assert_close(ours.run(None, {"v0": x} | override)[0], x @ override.get("v1", weight((3, 4))), roundings=4)


def test_inputs_and_earlier_outputs_stay_as_they_were(backend):
    g = Graph()
    x = g.value(Random((8, 8)))
    ours = session(g.model(g.Identity(x), g.ScatterND(x, [[0]], weight((1, 8))), g.Shape(x), g.Relu(x)), backend)
    kept = []
    for seed in range(RUNS):
        feeds = g.feeds(seed)
        outputs = ours.run(None, feeds)
        np.testing.assert_array_equal(feeds["v0"], g.feeds(seed)["v0"])
        np.testing.assert_array_equal(outputs[2], [8, 8])
        outputs[2][:] = feeds["v0"][:] = 0
        kept.append(outputs[0])
    np.testing.assert_array_equal(kept, [g.feeds(seed)["v0"] for seed in range(RUNS)])


def test_the_plan_for_a_growing_shape_is_made_ahead(backend, tmp_path):
    """The fifth is made in vain, and its shapes do not fit."""
    g = Graph()
    trace = tmp_path / "trace"
    ours = session(g.model(g.Gather(weight((4,)), g.Size(Random((1,))))), backend | {"trace": str(trace)})
    for length in range(4):
        assert ours.run(None, {"v0": np.ones(length, f32)})[0] == weight((4,))[length]
    assert [event["name"] for event in json.loads(trace.read_text())].count("plan found") == 1
    with pytest.raises(Exception, match="Gather"):
        ours.run(None, {"v0": np.ones(4, f32)})


def test_an_output_bound_to_an_input_that_another_passes_on(backend):
    g = Graph()
    x = g.value(Random((4,)))
    passed = g.SequenceAt(g.SequenceConstruct(x, x), given(0, i64))
    outputs = passed, g.Add(x, passed)
    ours, memory = session(g.model(*outputs), backend), np.arange(4, dtype=f32)
    binding = ours.io_binding()
    for name, value in (g.feeds() | {x: memory}).items():
        binding.bind_cpu_input(name, value)
    binding.bind_output(outputs[0])
    binding.bind_output(outputs[1], "cpu", 0, f32, memory.shape, memory.ctypes.data)
    ours.run_with_iobinding(binding)
    np.testing.assert_array_equal([binding.get_outputs()[0].numpy(), memory], [[0, 1, 2, 3], [0, 2, 4, 6]])
