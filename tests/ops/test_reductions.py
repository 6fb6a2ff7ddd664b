import numpy as np

from harness import FLOATS, Case, Given, Random, boolean, f16, f32, f64, given, i8, i32, i64, table, u8, u32, weight

REDUCTIONS = [f"Reduce{name}" for name in "Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare".split()]
NAN = given([[1, np.nan, 3] * 9, [4, 5, 6] * 9])


def positive(shape, dtype=f32):
    return Random(shape, dtype, 0.8, 1.2)


test_reductions = table(
    [Case(op, positive((3, 4, 19), t), axes) for op in REDUCTIONS for t in FLOATS for axes in ([0], [-1], [0, 2])]
    + [Case(op, positive((3, 4)), keepdims=0) for op in REDUCTIONS]
    + [Case(op, positive((3, 4)), axes=[1], keepdims=0, opset=11) for op in REDUCTIONS]
    + [Case(op, Random((3, 9), t), [1]) for op in REDUCTIONS[:6] for t in (i32, i64)]
    + [Case(op, Random((3, 0)), [1]) for op in REDUCTIONS if op != "ReduceMean"]
    + [Case(op, Random((9, 20), t, -99, 99), [0]) for op in ("ReduceMax", "ReduceMin") for t in (i8, u8, boolean)]
    + [Case("ReduceMax", NAN, [axis], keepdims=0, expect=lambda x, a=axis: x.max(a)) for axis in (0, 1)]
    + [
        Case(
            "ReduceSum", positive(shape), [axis], keepdims=0, expect=lambda x, a=axis: x.sum(a, dtype=f64), roundings=2
        )
        for shape, axis in (((300_001,), 0), ((9001, 20), 0), ((3, 70_001), 1), ((5000, 3), 1))
    ]
    + [
        Case("ReduceSum", Random((9,), u32, 0, 2**32 - 1), keepdims=0, expect=lambda x: x.sum(dtype=u32)),
        Case("ReduceMean", Given(np.full(5000, 60000, f16))),
        Case(
            "ReduceLogSumExp", given([[1000, 1000], [-np.inf, -np.inf]]), [1], expect=lambda _: [[1000.6931], [-np.inf]]
        ),
        Case("ReduceSumSquare", Random((3,)), noop_with_empty_axes=1, expect=np.square),
        Case("ReduceSum", Random((3, 4)), given([-1], i64)),
        Case("ReduceSum", Random(())),
    ]
)

test_positions = table(
    [
        Case(op, Random((4, 33, 5), t), axis=axis, keepdims=axis % 2, select_last_index=last)
        for op in ("ArgMax", "ArgMin")
        for t in (f32, f16, i32)
        for axis in (0, 1, -1)
        for last in (0, 1)
    ]
    + [
        Case("CumSum", Random((3, 9), t), np.array(1), exclusive=e, reverse=r)
        for t in (f32, f16, f64, i64)
        for e in (0, 1)
        for r in (0, 1)
    ]
    + [Case("ArgMax", NAN, axis=1, keepdims=0, expect=lambda x: x.argmax(1))]
)


def channels(dtype, count=6):
    return [weight((count,), dtype, low, 2) for low in (0.1, 0.2, 0.3, 0.4)]


test_normalizations = table(
    [
        Case("LayerNormalization", Random((2, 3, n), t), weight((n,), t), weight((n,), t, 0))
        for t in (f32, f16)
        for n in (1, 37, 768, 5000)
    ]
    + [Case("LayerNormalization", Random((2, 3, 8)), Random((3, 8)), axis=1, outputs=3)]
    + [Case("LayerNormalization", Random((2, 3, 8)), Random((3, 1)), Random((2, 1, 8)))]
    + [Case("LayerNormalization", Random((4, 64), f16, 50000, 60000), weight((64,), f16))]
    + [Case("RMSNormalization", Random((2, 3, 40), t), weight((40,), t), opset=23) for t in (f32, f16)]
    + [Case("BatchNormalization", Random(shape, t), *channels(t)) for t in FLOATS for shape in ((2, 6), (2, 6, 3, 5))]
    + [Case("BatchNormalization", Random((2, 6, 5)), *channels(f32), opset=7)]
    + [Case("BatchNormalization", Random((2, 6, 5)), *channels(f32), training_mode=1, outputs=3)]
    + [Case("InstanceNormalization", Random((2, 6, 5, 7), t), *channels(t)[:2]) for t in (f32, f16)]
)


def test_long_columns(tuned):
    Case("ReduceMean", Given(np.full((1, 16384, 8), 0.1, f32)), [1], expect=lambda x: x[:, :1]).check(tuned)
