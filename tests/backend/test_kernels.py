"""The tuned kernels at sizes that reach each of their variants, and that fit none of their tiles."""

import numpy as np
import pytest

from harness import (
    RUNS_UNTIL_TUNED,
    Graph,
    Random,
    assert_close,
    bf16,
    check,
    f16,
    f32,
    f64,
    given,
    i64,
    session,
    weight,
)

SINGLE_AND_HALF = pytest.mark.parametrize("dtype", [f32, f16, bf16], ids=str)

PRODUCTS = [
    (1, 4097, 33),
    (1, 2056, 70),
    (7, 40, 17),
    (128, 3072, 200),
    (130, 776, 2310),
    (49, 4608, 512),
    (1500, 72, 1100),
    (1100, 520, 1030),
    (2100, 520, 2050),
    (20001, 70, 61),
]


@SINGLE_AND_HALF
@pytest.mark.parametrize(("rows", "depth", "columns"), PRODUCTS)
def test_product_with_epilogue(rows, depth, columns, dtype, tuned):
    g = Graph()
    factor = weight((depth, columns), dtype, -(depth**-0.5), depth**-0.5)
    sums = g.Add(g.MatMul(Random((rows, depth), dtype), factor), weight((columns,), dtype))
    check(g, [g.Gelu(g.Add(sums, Random((rows, columns), dtype)))], tuned, roundings=4, until_tuned=True)


@pytest.mark.parametrize("dtype", [f32, f16], ids=str)
def test_infinite_factors_give_infinite_sums(dtype, tuned):
    g = Graph()
    a = np.array([[np.inf, 1], [-np.inf, 2], [np.nan, 3], [0.1, 4]], dtype)
    b = np.array([[1, -0.3, 0], [2, 5, 1]], dtype)
    with np.errstate(invalid="ignore"):
        check(g, [g.MatMul(given(a, dtype), b)], tuned, expect=lambda x: x.astype(f64) @ b.astype(f64))


CONVOLUTIONS = [
    ((1, 256, 14, 14), (264, 256, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((3, 35, 9, 13), (19, 35, 3, 3), {}),
    ((2, 300, 6, 7), (67, 300, 3, 3), {"pads": [0, 3, 2, 1]}),
    ((7, 32, 101, 60), (16, 32, 3, 3), {"pads": [1, 0, 0, 1]}),
    ((5, 64, 57, 55), (130, 64, 3, 3), {"pads": [1, 1, 1, 1], "strides": [1, 2]}),
    ((3, 3, 101, 99), (64, 3, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
    ((2, 48, 17, 19), (66, 16, 3, 3), {"group": 3, "dilations": [2, 1]}),
    ((1, 40, 2001), (24, 40, 7), {"pads": [9, 4], "dilations": [3]}),
    ((1, 40, 2001), (24, 20, 3), {"pads": [0, 2], "group": 2}),
    ((1, 16, 9, 10, 11), (24, 16, 3, 3, 3), {"pads": [1, 1, 1, 1, 1, 1]}),
]


@SINGLE_AND_HALF
@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS)
def test_convolution_with_epilogue(x, w, attributes, dtype, tuned):
    g = Graph(22)
    limit = np.prod(w[1:]) ** -0.5
    data = g.value(Random(x, dtype))
    skip, sums = (
        g.Conv(data, weight(w, dtype, -limit, top), weight(w[:1], dtype), **attributes) for top in (limit, limit * 0.99)
    )
    check(g, [g.Relu(g.Add(sums, skip))], tuned, roundings=4, until_tuned=True)


@pytest.mark.parametrize("odd", [0.5, np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize("where", [0, 1], ids=["data", "weights"])
def test_3x3_convolution_with_an_odd_value(odd, where, tuned):
    """Sums and differences of neighbours would overflow, or cancel an infinity."""
    factors = [weight((1, 33, 12, 11), low=0.01, high=0.02), weight((21, 33, 3, 3), low=0.01, high=0.02)]
    factors[where][0, 5, 1:3, 1:3] = odd
    g = Graph()
    check(g, [g.HardSwish(g.Conv(*map(given, factors)))], tuned)


def attention(g, dtype, batch, heads, queries, keys, depth, width, mask):
    q, k, v = (
        Random((batch, heads, *shape), dtype, -1, 1) for shape in ((queries, depth), (keys, depth), (keys, width))
    )
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), np.array(0.25, dtype))
    return g.MatMul(g.Softmax(scores if mask is None else g.Add(scores, mask)), v)


@SINGLE_AND_HALF
@pytest.mark.parametrize(
    "sizes",
    [(1, 2, 1, 1, 8, 8), (1, 12, 197, 197, 64, 64), (2, 3, 17, 300, 32, 24), (9, 8, 70, 131, 64, 64),
     (1, 2, 33, 65, 80, 128), (6, 12, 65, 64, 128, 96), (40, 2, 5, 7, 16, 32), (1, 2, 9, 11, 13, 160)],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("mask", [None, "keys", "full"])
def test_attention(sizes, mask, dtype, tuned):
    batch, heads, queries, keys = sizes[:4]
    masks = {None: None, "keys": Random((batch, 1, 1, keys), dtype), "full": Random((heads, queries, keys), dtype)}
    g = Graph()
    check(g, [attention(g, dtype, *sizes, masks[mask])], tuned, roundings=6)


@pytest.mark.parametrize("dtype", [f32, f16], ids=str)
def test_attention_with_leading_keys_masked_out(dtype, tuned):
    g = Graph()
    mask = given(np.where(np.arange(300) < 290, -np.inf, 0), dtype)
    check(g, [attention(g, dtype, 1, 2, 20, 300, 64, 64, mask)], tuned, roundings=6)


@SINGLE_AND_HALF
@pytest.mark.parametrize("shape", [(3, 1), (70, 7), (5, 256), (33, 769), (2, 20011)], ids=str)
def test_rows(shape, dtype, tuned):
    g = Graph()
    x = g.value(Random(shape, dtype, 5, 8))
    check(
        g,
        [g.Softmax(x), g.LayerNormalization(x, weight(shape[1:], dtype), weight(shape[1:], dtype))],
        tuned,
        roundings=4,
    )


@pytest.mark.parametrize("dtype", [f32, f16, i64], ids=str)
@pytest.mark.parametrize(("shape", "axes"), [((300007,), [0]), ((5001, 40), [0]), ((70, 3, 900), [0, 2])], ids=str)
def test_long_reductions(shape, axes, dtype, tuned):
    g = Graph()
    x = Random(shape, dtype, 0, 3)
    mean = dtype != i64
    expect = lambda x: (np.mean if mean else np.sum)(x.astype(f64), tuple(axes), keepdims=True)  # noqa: E731
    check(g, [(g.ReduceMean if mean else g.ReduceSum)(x, axes)], tuned, expect=expect)


@pytest.mark.parametrize("count", [300_001, 5_000_003, pytest.param(40_000_001, marks=pytest.mark.full)])
def test_large_inputs_and_outputs(count, tuned):
    g = Graph()
    a, b = g.value(Random((count,))), g.value(Random((7,), f16))
    check(g, [g.Neg(b), g.Abs(a), g.Cast(a, to=10)], tuned, roundings=0)


def test_a_growing_arena_spoils_no_earlier_plan(tuned):
    g = Graph()
    factor = weight((64, 64))
    ours = session(g.model(g.Tanh(g.MatMul(Random((1, 64)), factor))), tuned)
    rng = np.random.default_rng(0)
    for rows in [2] * RUNS_UNTIL_TUNED + [50_000, 2, 2]:
        x = rng.uniform(-0.2, 0.2, (rows, 64)).astype(f32)
        assert_close(ours.run(None, {"v0": x})[0], np.tanh(x.astype(f64) @ factor))
