import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from harness import Case, Given, Graph, Random, f32, given, i8, i32, i64, session, table, u8, weight


def bytes_of(shape, dtype):
    return Random(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)


def constant_bytes(shape, dtype):
    return weight(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)


def integer_product(a_shape, b_shape, a_type, b_type, per_line):
    b = constant_bytes(b_shape, b_type)
    a_zero = constant_bytes(a_shape[-2:-1] if per_line else (), a_type)
    b_zero = constant_bytes(b_shape[-1:] if per_line else (), b_type)

    def expect(a):
        return (a.astype(i64) - (a_zero[:, None] if per_line else a_zero)) @ (b.astype(i64) - b_zero)

    return Case("MatMulInteger", bytes_of(a_shape, a_type), b, a_zero, b_zero, expect=expect)


test_integer_products = table(
    [
        integer_product(*shapes, a, b, per_line)
        for shapes in [((5, 7), (7, 3)), ((2, 13, 3101), (3101, 70)), ((2, 1, 6, 8), (3, 8, 17)), ((3, 0), (0, 2))]
        for a, b, per_line in [(u8, i8, False), (i8, u8, True), (u8, u8, False), (i8, i8, True)]
    ]
    + [
        Case(
            "MatMulInteger", bytes_of((2, 9, 33), u8), bytes_of((2, 33, 80), i8), expect=lambda a, b: a.astype(i32) @ b
        ),
        # Pairs of these products overflow the 16-bit sums of some instructions.
        Case(
            "MatMulInteger", given([[255] * 2000], u8), np.full((2000, 2), -128, i8), expect=lambda _: [[-65280000] * 2]
        ),
    ]
)

SCALE, ZERO = np.array(0.02, f32), np.array(120, u8)
CONVOLUTIONS = [((2, 4, 7, 8), (6, 2, 3, 3), 2), ((1, 64, 6, 5), (10, 32, 3, 3), 2), ((1, 300, 9), (5, 300, 1), 1)]

test_integer_convolutions = table(
    [
        Case(
            "ConvInteger",
            bytes_of(x, u8),
            constant_bytes(w, u8),
            ZERO,
            np.array(7, u8),
            group=groups,
            pads=[1] * 2 * len(x[2:]),
        )
        for x, w, groups in CONVOLUTIONS
    ]
    + [
        Case(
            "QLinearConv",
            bytes_of(x, u8),
            SCALE,
            ZERO,
            constant_bytes(w, u8),
            weight(w[:1], low=0.01, high=0.02),
            np.full(w[0], 128, u8),
            np.array(0.9, f32),
            ZERO,
            weight(w[:1], i32, -999, 999),
            group=groups,
        )
        for x, w, groups in CONVOLUTIONS
    ]
)

test_quantising = table(
    [
        Case("QuantizeLinear", given([0.01, 0.03, 0.05, -9, 9, np.inf, -np.inf]), SCALE, ZERO),
        Case(
            "QuantizeLinear", Random((3, 7)), weight((3, 3), low=0.1), weight((3, 3), i8, -9, 9), axis=1, block_size=3
        ),
        Case("DequantizeLinear", bytes_of((3, 7, 2), i8), weight((7,)), weight((7,), i8, -9, 9)),
        Case("DynamicQuantizeLinear", Random((9, 31)), outputs=3),
        Case("DynamicQuantizeLinear", given([0, 0]), outputs=3),
        Case("DynamicQuantizeMatMul", Random((5, 9)), weight((9, 4), i8, -60, 60), SCALE, domain="com.microsoft"),
    ]
)

FLOAT8 = [np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
EVERY_HALF = np.arange(2**16).astype(np.uint16).view(np.float16).astype(f32)


def rounded_to(dtype):
    with np.errstate(invalid="ignore", over="ignore"):
        return EVERY_HALF.astype(dtype)


test_float8 = table(
    [
        Case(
            "Cast",
            Given(EVERY_HALF),
            to=helper.np_dtype_to_tensor_dtype(t),
            saturate=0,
            expect=lambda _, t=t: rounded_to(t),
        )
        for t in FLOAT8
    ]
    + [Case("Cast", Given(np.arange(256, dtype=u8).view(t)), to=1, expect=lambda x: x, roundings=0) for t in FLOAT8]
)


@pytest.mark.parametrize("extreme", [-128, -65, -64, 64, 65, 127])
def test_sums_of_extreme_bytes_do_not_saturate(extreme, tuned):
    factor = np.full((40, 20), extreme, i8)
    Case("MatMulInteger", Random((7, 40), u8, 254, 255), factor, expect=lambda a: a.astype(int) @ factor).check(tuned)


def test_floats_are_rounded_to_four_bits(backend):
    g = Graph()
    model = g.model(g.Cast(g.Cast(Random((3,)), to=22), to=3))
    assert session(model, backend).run(None, {"v0": np.array([1.6, -1.6, 2.5], f32)})[0].tolist() == [2, -2, 2]
