import numpy as np
import pytest

from harness import (
    Case,
    Given,
    Graph,
    Random,
    boolean,
    check,
    f16,
    f32,
    f64,
    given,
    i32,
    i64,
    run,
    session,
    table,
    u8,
    weight,
)


def distinct(shape, axis):
    return np.random.default_rng(0).permuted(np.indices(shape)[axis], axis=axis)


test_scatters = table(
    [
        Case(
            "ScatterElements",
            Random((4, 5, 3), t),
            given(distinct((3, 5, 2), 1) - 5, i64),
            Random((3, 5, 2), t),
            axis=1,
        )
        for t in (f32, f16, f64, u8, i64, boolean)
    ]
    + [
        Case(op, Random((4, 5), t), Random(indices, i64, -4, 3), Random(updates, t), reduction=reduction, roundings=4)
        for op, indices, updates in [("ScatterElements", (6, 5), (6, 5)), ("ScatterND", (6, 1), (6, 5))]
        for reduction in ("add", "mul", "max", "min")
        for t in (f32, i32, i64)
    ]
    + [
        Case("ScatterElements", given([2], i32), [0], given([3], i32), reduction="mul", expect=lambda *_: [6]),
        Case("ScatterND", Random((3, 2)), np.zeros((0, 2), i64), np.zeros(0, f32)),
        Case("Col2Im", Random((2, 12, 12)), [6, 5], [3, 2], pads=[1, 0, 1, 0], strides=[2, 1], roundings=2),
    ]
)

test_top_k = table(
    [
        Case("TopK", Random(shape, t, -9, 9), given([k], i64), axis=axis, largest=largest, outputs=2)
        for shape, axis, k in [((3, 500), 1, 7), ((40, 3), 0, 40), ((2, 9), -1, 1), ((2, 9), -1, 0)]
        for t in (f32, i64)
        for largest in (0, 1)
    ]
)

test_sizes_from_data = table(
    [Case("NonZero", Random(shape, t, 0, 1)) for shape in [(7,), (3, 4, 5), (2, 0)] for t in (i32, boolean)]
    + [Case("Compress", Random((4, 5, 2)), Random((4,), boolean), **a) for a in ({}, {"axis": 0}, {"axis": -2})]
    + [Case("Unique", Random((9, 2), i64, 0, 2), outputs=4, sorted=s, **a) for s in (0, 1) for a in ({}, {"axis": 0})]
    + [
        Case(
            "NonMaxSuppression",
            Random((2, 60, 4), low=0),
            Random((2, 3, 60)),
            [9],
            0.3,
            -1.0,
            center_point_box=centered,
        )
        for centered in (0, 1)
    ]
)

test_others = table(
    [
        Case("OneHot", Random((3, 4), i64, -7, 7), 5, np.array([2, 9], f32), axis=1),
        Case("ReverseSequence", Random((5, 3, 2)), given([5, 1, 3], i64)),
        Case("Det", Random((3, 5, 5), f64), expect=np.linalg.det, roundings=100),
        Case("Det", given([[1, 2], [2, 4]]), expect=lambda _: 0),
    ]
)


def test_a_size_from_data_flows_on_with_constants_intact(backend):
    g = Graph()
    factor = g.Transpose(weight((6, 4)))
    x = g.value(Random((30, 4)))
    rows = g.Squeeze(g.NonZero(g.Greater(g.ReduceSum(g.MatMul(x, factor), [1], keepdims=0), 0.0)), [0])
    check(g, [g.MatMul(g.Gather(x, rows), factor), g.Shape(rows)], backend, roundings=2)


def test_range_slice_scatter_follows_the_shape(backend):
    g = Graph()
    updates = g.value(Random((1, 2)))
    rows = g.Unsqueeze(g.Slice(g.Range(0, 8, 1), [0], g.Shape(updates, end=1)), [1])
    ours = session(g.model(g.ScatterND(np.zeros((8, 2), f32), rows, updates)), backend)
    for count in (3, 8, 1, 3, 3, 3):
        x = weight((count, 2))
        np.testing.assert_array_equal(run(ours, {"v0": x})[0], np.pad(x, [(0, 8 - count), (0, 0)]))


@pytest.mark.full
def test_gather_beyond_two_to_the_31(tuned):
    g = Graph()
    data = np.zeros((2**16 + 1, 2**15), u8)
    data[-1] = 7
    check(g, [g.Gather(Given(data), given([2**16], i64))], tuned, expect=lambda *_: data[-1:])
