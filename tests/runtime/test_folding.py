"""What is computed while planning, and how long it is kept."""

import sys

import numpy as np
import pytest

import peers
from harness import Graph, Random, check, f32, session, weight


@pytest.mark.parametrize("width", [4, 256])
def test_several_outputs_of_one_node(width, backend):
    g = Graph()
    x = g.Expand(weight((1, 1, 4)), g.Shape(Random((3, 2, 4))))
    weights = weight((1, 4 * width, 4)), weight((1, 4 * width, width)) / 10
    check(g, g.LSTM(x, *weights, hidden_size=width, outputs=3), backend, roundings=10)


def part_of_a_weight(g, x, length):
    return g.MatMul(x, g.Slice(weight((1024, 1024)), [0], length, [0]))


def masks(g, x, length):
    mask = g.Trilu(g.Expand(0.5, g.Concat(length, length, axis=0)))
    return g.ReduceSum(g.Mul(g.Add(x, mask), g.Neg(mask)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("build", [part_of_a_weight, masks])
def test_what_follows_from_a_length_leaves_with_its_plan(build, backend):
    """Kept for ever, it would take over 400 MB."""
    g = Graph()
    x = g.value(Random((1, 8)))
    ours = session(g.model(build(g, x, g.Shape(x, start=1))), backend | {"cache_limit_bytes": "10000000"})
    for length in range(1000, 850, -1):
        ours.run(None, {x: np.ones((1, length), f32)})
        if length == 990:
            before = peers.host_megabytes()
    assert peers.host_megabytes() - before < 100
