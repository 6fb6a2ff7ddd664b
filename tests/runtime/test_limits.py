"""Graphs and tensors at and beyond the stated limits."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from harness import Graph, Random, f32, given, i64, session


def test_a_chain_of_100_000_nodes(tuned):
    g = Graph()
    x = g.value(Random((3,)))
    for _ in range(50_000):
        x = g.Neg(g.Transpose(x))
    np.testing.assert_array_equal(session(g.model(x), tuned).run(None, g.feeds())[0], g.feeds()["v0"])


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([2**31, 1], "dimension outside"),
        ([2**30, 2**30, 1], r"2\^48 elements"),
        ([-5, 1], "-5"),
        ([2**23, 2**23, 1], "memory|alloc"),
    ],
)
def test_impossible_shapes(shape, message, tuned):
    g = Graph()
    ours = session(g.model(g.ReduceMax(g.CumSum(g.Expand(Random((1,)), given([2], i64)), 0))), tuned)
    with pytest.raises(Exception, match=message):
        ours.run(None, {"v0": np.ones(1, f32), "v1": np.array(shape)})
    assert ours.run(None, {"v0": np.ones(1, f32), "v1": np.array([4])})[0] == 4


def test_too_many_axes(tuned):
    g = Graph()
    ours = session(g.model(g.Transpose(Random((2,) * 13))), tuned)
    with pytest.raises(Exception, match="more than 12 nested loops"):
        ours.run(None, g.feeds())


def test_deeply_nested_branches(tuned):
    text = "y0 = Neg(x)"
    for depth in range(1, 30):
        other = f"b () => (float[] z{depth}) {{ z{depth} = Abs(x) }}"
        text = f"y{depth} = If(c) <then_branch = a () => (float[] y{depth - 1}) {{ {text} }}, else_branch = {other}>"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g (bool c, float[] x) => (float[] y29) {{ {text} }}'
    )
    assert session(model, tuned).run(None, {"c": np.array(True), "x": np.ones(1, f32)})[0] == -1


UNDER_A_CAP = """
import resource, numpy as np, onnxruntime_ep_mlx
from harness import *
onnxruntime_ep_mlx.register_execution_provider_library()
g = Graph()
# Each length folds a table of 40 MB into its plan.
table = g.Sin(g.Range(0.0, given(1.0), 1.0))
ours = session(g.model(g.ReduceMax(g.Add(table, given([0.0])))), {"device": "cpu"})
run = lambda length: ours.run(None, {"v1": np.array(length, f32), "v3": np.ones(1, f32)})[0]
assert run(1) == 1
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 400 * 2**20,) * 2)
for length in range(10**7, 10**7 + 16):
    assert run(length) > 1.99
try:
    run(10**9)
except Exception as error:
    print(error)
assert run(1) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_plans_give_way_when_memory_runs_short():
    output = subprocess.check_output(
        [sys.executable, "-c", UNDER_A_CAP], cwd=Path(__file__).parents[1], text=True, timeout=120
    )
    assert "out of host memory" in output
