import itertools

import numpy as np

from harness import FLOATS, Case, Given, Random, f16, f32, f64, i32, i64, table, u32, u64, weight

SHAPES = [
    ((5, 7), (7, 3)),
    ((7,), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7,)),
    ((3, 1, 5, 8), (4, 8, 16)),
    ((5, 8), (2, 3, 8, 4)),
    ((2, 3, 13, 64), (1, 1, 64, 72)),
    ((1, 1, 1), (1, 1, 1)),
    ((0, 4), (4, 3)),
    ((2, 0, 3, 4), (4, 5)),
    ((3, 0), (0, 5)),
    ((0,), (0,)),
]
LARGE = [(1, 1000, 130), (67, 1601, 83), (400, 96, 200), (128, 384, 1152)]


def matmul(a, b):
    """Sums floats in float64."""
    return np.matmul(a.astype(f64), b.astype(f64)) if a.dtype.kind == "f" else np.matmul(a, b)


def with_weight(shape, factor):
    return Case(
        "MatMul", Random(shape, factor.dtype), factor, expect=lambda a: matmul(a, factor.astype(f64)), roundings=2
    )


test_matmul = table(
    [Case("MatMul", Random(a, t), Random(b, t), expect=matmul) for a, b in SHAPES for t in (*FLOATS, i32, i64)]
    + [with_weight((m, k), weight((k, n), t)) for m, k, n in LARGE for t in FLOATS]
    + [with_weight((2, 3, 9, 40), weight((3, 40, 70), t)) for t in (f32, f16)]
    + [
        Case("MatMul", Random((9, 33), t, 0, top), Random((33, 21), t, 0, top), expect=matmul)
        for t, top in ((i32, 2**31 - 1), (u32, 2**32 - 1), (i64, 2**29), (u64, 2**64 - 1))
    ]
)


def gemm(dtype, depth, c_shape, trans_a=0, trans_b=0, alpha=1.0, beta=1.0):
    a, b = Random((depth, 5) if trans_a else (5, depth), dtype), Random((24, depth) if trans_b else (depth, 24), dtype)

    def expect(a, b, c=0):
        return alpha * matmul(a.T if trans_a else a, b.T if trans_b else b) + beta * np.asarray(c, f64)

    inputs = (a, b) if c_shape is None else (a, b, Random(c_shape, dtype))
    return Case("Gemm", *inputs, transA=trans_a, transB=trans_b, alpha=alpha, beta=beta, expect=expect, roundings=2)


BIG = Given(np.full((2, 8), 200, f16))

test_gemm = table(
    [gemm(t, 16, c) for t in (*FLOATS, i64) for c in (None, (), (1,), (24,), (1, 24), (5, 1), (5, 24))]
    + [gemm(t, 16, (24,), *flags, 0.5, -2.0) for t in (*FLOATS, i32) for flags in itertools.product((0, 1), (0, 1))]
    + [gemm(t, 0, (24,), beta=3.0) for t in (f32, f16, i64)]
    + [
        gemm(i64, 7, (5, 1), alpha=3.0, beta=-2.0),
        Case("Gemm", Random((2, 3)), weight((4, 3)), weight((4,)), transB=1, opset=7),
        Case("Gemm", Random((2, 3)), weight((3, 4)), Given(np.full(4, np.nan, f32)), beta=0.0),
        Case("Gemm", BIG, BIG, transB=1, alpha=2.0**-8),
    ]
)
