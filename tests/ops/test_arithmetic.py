import numpy as np
from onnx import helper

from harness import FLOATS, INTEGERS, Case, Random, bf16, boolean, f16, f32, f64, given, i8, i32, i64, table, u8, u64

SPECIAL = [0.0, -0.0, 1e-20, -1e-6, 0.5, -0.5, 1.5, 2.5, 30, -30, 88.5, 1000, -1000, 1e6, np.inf, -np.inf, np.nan]
DOMAINS = {"Acos": (-1, 1), "Asin": (-1, 1), "Atanh": (-0.9, 0.9), "Acosh": (1, 9), "Log": (0.1, 9), "Sqrt": (0, 9)}
UNARY = "Abs Asinh Atan Ceil Cos Cosh Exp Floor Neg Reciprocal Round Sigmoid Sign Sin Sinh Tan Tanh".split()
NUMPY = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Sin": np.sin, "Cos": np.cos, "Round": np.rint, "Sign": np.sign}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
COMPARE = {"Equal": np.equal, "Less": np.less, "Greater": np.greater}
COMPARE |= {"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal}
TYPES = (*FLOATS, *INTEGERS, boolean)


def whole_range(shape, dtype):
    return Random(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max)


def quietly(function):
    return np.errstate(all="ignore")(lambda *inputs: function(*inputs))


test_functions = table(
    [Case(op, Random((3, 37), t, *DOMAINS.get(op, (-3, 3))), opset=22) for op in [*UNARY, *DOMAINS] for t in FLOATS]
    + [Case("Erf", Random((3, 37), t)) for t in (f32, f16, bf16)]
    + [Case(op, given([x] * 20), expect=quietly(function)) for op, function in NUMPY.items() for x in SPECIAL]
    + [Case(op, given(SPECIAL)) for op in ("Erf", "Sigmoid", "IsNaN", "IsInf", "Floor", "Ceil")]
    + [Case("IsInf", given(SPECIAL, t), detect_negative=0) for t in FLOATS]
    + [
        Case(op, whole_range((50,), t), expect=f)
        for op, f in (("Abs", np.abs), ("Neg", np.negative))
        for t in (i8, i64)
    ]
    + [Case("BitwiseNot", whole_range((50,), t), expect=np.invert) for t in INTEGERS]
    + [Case("Not", Random((5, 7), boolean)), Case("Exp", Random(())), Case("Exp", Random((0, 3)))]
)

test_binary = table(
    [Case(op, Random((2, 1, 19), t), Random((3, 1), t), expect=f) for op, f in BINARY.items() for t in FLOATS]
    + [Case(op, whole_range((4, 9), t), whole_range((9,), t), expect=f) for op, f in BINARY.items() for t in INTEGERS]
    + [Case(op, Random((40,), t), Random((40,), t), expect=f) for op, f in COMPARE.items() for t in (f16, f64, i8, u64)]
    + [Case(op, given(SPECIAL), given([[1], [np.nan]]), expect=BINARY[op]) for op in ("Max", "Min")]
    + [Case(op, Random((3, 8), boolean), Random((8,), boolean)) for op in ("And", "Or", "Xor", "Equal")]
    + [
        Case(f"Bitwise{op}", whole_range((9,), t), whole_range((9,), t))
        for op in ("And", "Or", "Xor")
        for t in (u8, i64)
    ]
    + [Case(op, Random((2, 3), t), Random((3,), t), Random((), t)) for op in ("Sum", "Mean", "Max") for t in (f32, f16)]
    + [Case("Where", Random((4, 1), boolean), Random((5,), t), Random((), t), expect=np.where) for t in TYPES]
    + [
        Case("BitShift", whole_range((30,), t), Random((30,), t, 0, 7), direction=d)
        for t in (u8, u64)
        for d in ("LEFT", "RIGHT")
    ]
    + [Case("Add", Random((2, 3)), Random((3,)), opset=7), Case("Mul", Random((0, 3)), Random((1, 3)))]
    + [Case("Add", given([2**62 + 1], i64), np.array(2**60 + 1), expect=lambda x: x + 2**60 + 1)]
)

LEAST = np.iinfo(i32).min
DIVIDENDS, DIVISORS = given([7, -7, 7, -7, 6, LEAST, LEAST], i32), given([2, 2, -2, -2, -3, -1, 7], i32)

test_division = table(
    [Case("Div", Random((3, 20), t), Random((20,), t, 1, 5)) for t in (*FLOATS, i32, i64)]
    + [Case("Div", whole_range((50,), t), Random((50,), t, 1, 99)) for t in INTEGERS]
    + [Case("Mod", Random((50,), t, -99, 99), Random((50,), t, 1, 9), fmod=m) for t in (i8, u8, i64) for m in (0, 1)]
    + [Case("Mod", Random((50,), t, -99, 99), Random((50,), t, -9, -1), fmod=1, expect=np.fmod) for t in FLOATS]
    + [Case("Pow", Random((30,), t, 0.1, 3), Random((30,), e)) for t in (f32, f16, f64) for e in (t, i64)]
    + [
        Case("Div", DIVIDENDS, DIVISORS, expect=lambda *_: [3, -3, -3, 3, -2, LEAST, -306783378]),
        Case("Mod", DIVIDENDS, DIVISORS, expect=lambda *_: [1, 1, -1, -1, 0, 0, 5]),
        Case("Mod", DIVIDENDS, DIVISORS, fmod=1, expect=lambda *_: [1, -1, 1, -1, 0, 0, -2]),
        Case("Pow", Random((30,)), 2.0),
        Case("Pow", Random((30,), i32, 1, 9), Random((30,), f32, 0, 3)),
        Case(
            "Pow",
            given([2, 1, -1, -1, 3], i64),
            given([-1, -5, -3, -2, 39], i64),
            expect=lambda *_: [0, 1, -1, 1, 3**39],
        ),
    ]
)


def cast(source, to):
    return Case(
        "Cast", source, to=helper.np_dtype_to_tensor_dtype(to), expect=quietly(lambda x: x.astype(to)), roundings=0
    )


test_casts = table(
    [cast(Random((33,), a, 0, 100), b) for a in TYPES for b in TYPES]
    + [cast(whole_range((33,), a), b) for a in (i64, u8) for b in (*INTEGERS, boolean)]
    + [cast(given(SPECIAL), b) for b in (f16, bf16, f64, boolean)]
    + [cast(given(SPECIAL[:-4] + SPECIAL[-3:], a), f32) for a in (f16, bf16)]
    + [cast(Random((33,), f32, -99, 99), i32), Case("CastLike", Random((5,)), Random((1,), f64))]
)
