"""Random shapes, strides, axes and types: the tuned back ends against plain MLX and NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness import Graph, Random, assert_close, f16, f32, f64, i8, i32, i64, session, u8

PLAIN = {"device": "cpu", "backend": "plain"}
SIZES = st.sampled_from([1, 1, 2, 3, 5, 8, 17, 33])
SHAPES = st.lists(SIZES, min_size=1, max_size=4).map(tuple)


def strided(data, g, shape, dtype, low=-3, high=3):
    """An input seen through a transpose, slices with steps and a broadcast: its name in `g`, and its value."""
    rank = len(shape)
    order = data.draw(st.permutations(range(rank)))
    steps = [data.draw(st.sampled_from([1, 1, 1, 2, -1, -3])) for _ in shape]
    sizes = [1 if data.draw(st.integers(0, 5)) == 0 else size for size in shape]
    stored = [size * abs(step) + 1 for size, step in zip(sizes, steps, strict=True)]
    name = g.value(Random(tuple(stored[order.index(axis)] for axis in range(rank)), dtype, low, high))
    starts = [1 if step > 0 else -1 for step in steps]
    stops = [size if step > 0 else 0 for size, step in zip(stored, steps, strict=True)]
    view = g.Expand(g.Slice(g.Transpose(name, perm=order), starts, stops, list(range(rank)), steps), list(shape))
    value = g.feeds()[name].transpose(order)[tuple(map(slice, starts, stops, steps))]
    return view, np.broadcast_to(value, shape)


def agree(g, output, expected, tuned, roundings=1):
    model, feeds = g.model(output), g.feeds()
    actual = session(model, tuned).run(None, feeds)[0]
    assert_close(actual, expected, roundings)
    assert_close(actual, session(model, PLAIN).run(None, feeds)[0], 2 * roundings)


@given(data=st.data(), shape=SHAPES, dtype=st.sampled_from([f32, f16, f64, i8, u8, i32, i64]))
def test_elementwise_chains(tuned, data, shape, dtype):
    g = Graph()
    values = [strided(data, g, shape, dtype) for _ in range(3)]
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum}
    for op in data.draw(st.lists(st.sampled_from([*functions, "Where"]), min_size=1, max_size=3)):
        (a, x), (b, y) = values[-1], data.draw(st.sampled_from(values))
        if op == "Where":
            values.append((g.Where(g.Less(a, b), values[0][0], b), np.where(x < y, values[0][1], y)))
        else:
            values.append((getattr(g, op)(a, b), functions[op](x, y)))
    agree(g, *values[-1], tuned, roundings=0)


@given(
    data=st.data(),
    shape=SHAPES,
    dtype=st.sampled_from([f32, f64, i32, i64]),
    kind=st.sampled_from(["Sum", "Max", "Min"]),
)
def test_reductions(tuned, data, shape, dtype, kind):
    g = Graph()
    name, x = strided(data, g, shape, dtype, low=1)
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    expected = getattr(np, kind.lower())(x.astype(f64), tuple(axes), keepdims=True)
    agree(g, getattr(g, f"Reduce{kind}")(name, axes), expected, tuned, roundings=4)


@given(data=st.data(), batch=st.lists(st.integers(1, 3), max_size=2), sizes=st.tuples(SIZES, SIZES, SIZES),
       dtype=st.sampled_from([f32, f16, f64, i32]))  # fmt: skip
def test_products(tuned, data, batch, sizes, dtype):
    g = Graph()
    a, x = strided(data, g, (*batch, *sizes[:2]), dtype, low=0)
    b, y = strided(data, g, (*batch[data.draw(st.integers(0, 2)) :], *sizes[1:]), dtype, low=0)
    agree(g, g.MatMul(a, b), x.astype(f64) @ y.astype(f64), tuned)


@given(data=st.data(), shape=SHAPES, dtype=st.sampled_from([f32, f16]))
def test_softmax(tuned, data, shape, dtype):
    g = Graph()
    name, x = strided(data, g, shape, dtype)
    axis = data.draw(st.integers(0, len(shape) - 1))
    powers = np.exp(x.astype(f64))
    agree(g, g.Softmax(name, axis=axis), powers / powers.sum(axis, keepdims=True), tuned)


@given(data=st.data(), shape=SHAPES, dtype=st.sampled_from([f32, f16, u8, i64]))
def test_gathers(tuned, data, shape, dtype):
    g = Graph()
    name, x = strided(data, g, shape, dtype)
    axis = data.draw(st.integers(0, len(shape) - 1))
    indices, chosen = strided(data, g, (2, 3), data.draw(st.sampled_from([i32, i64])), -shape[axis], shape[axis] - 1)
    agree(g, g.Gather(name, indices, axis=axis), np.take(x, chosen, axis), tuned, roundings=0)


@given(data=st.data(), groups=st.integers(1, 3), channels=st.tuples(SIZES, SIZES), rank=st.integers(1, 2))
def test_convolutions(tuned, data, groups, channels, rank):
    kernel, strides, dilations = (data.draw(st.tuples(*[st.integers(1, 3)] * rank)) for _ in range(3))
    pads = data.draw(st.tuples(*[st.integers(0, 2)] * 2 * rank))
    g = Graph()
    a, x = strided(data, g, (2, groups * channels[0], *(7, 9)[:rank]), f32, low=0)
    b, w = strided(data, g, (groups * channels[1], channels[0], *kernel), f32, low=0)
    padded = np.pad(x.astype(f64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + rank))
    windows = windows[(..., *(slice(None, None, step) for step in strides + dilations))]
    patches = windows.reshape(2, groups, channels[0], -1, np.prod(kernel))
    expected = np.einsum("ngcpk,gmck->ngmp", patches, w.reshape(groups, channels[1], channels[0], -1))
    result = g.Conv(a, b, group=groups, strides=strides, dilations=dilations, pads=pads)
    agree(g, result, expected.reshape(2, -1, *windows.shape[2 : 2 + rank]), tuned)
