import numpy as np

from harness import FLOATS, Case, Random, f16, f32, f64, given, i8, i64, table

PLAIN = (
    "Relu",
    "LeakyRelu",
    "Elu",
    "Selu",
    "ThresholdedRelu",
    "HardSigmoid",
    "HardSwish",
    "Softplus",
    "Softsign",
    "Mish",
)
EXTREME = given([-1e4, -100, -20, -1e-4, 0, 1e-4, 20, 100, 1e4])

test_activations = table(
    [Case(op, Random((3, 41), t, -8, 8), opset=22) for op in (*PLAIN, "Gelu") for t in FLOATS if t != f64]
    + [Case(op, EXTREME) for op in (*PLAIN, "Gelu", "Celu")]
    + [Case("Gelu", Random((99,), t, -8, 8), approximate="tanh") for t in (f32, f16)]
    + [
        Case(op, Random((99,)), alpha=0.3)
        for op in ("LeakyRelu", "Elu", "Selu", "Celu", "ThresholdedRelu", "HardSigmoid")
    ]
    + [Case("Relu", Random((9,), t), expect=lambda x: np.maximum(x, 0)) for t in (f64, i8, i64)]
    + [Case("Clip", Random((40,), t, -9, 9), Random((), t, -3, 0), Random((), t, 1, 3)) for t in (f32, f16, i64)]
    + [
        Case("Relu", given([np.nan, -1, 1]), expect=lambda _: [np.nan, 0, 1]),
        Case("Swish", Random((99,)), opset=24, alpha=0.5, expect=lambda x: x / (1 + np.exp(-0.5 * x))),
        Case("Shrink", Random((99,)), bias=0.5, lambd=1.0),
        Case("PRelu", Random((2, 3, 4)), Random((3, 1))),
        Case("Clip", Random((40,), f32, -9, 9), 0.0, 6.0),
        Case("Clip", Random((40,)), None, 1.0),
        Case("Clip", Random((40,)), 2.0, 1.0),
        Case("Clip", Random((40,)), opset=7, min=-1.0),
    ]
)

test_softmax = table(
    [
        Case(op, Random((2, 5, 37), t), opset=opset, axis=axis)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for t in (f32, f16)
        for opset in (11, 13)
        for axis in (0, 1, -1)
    ]
    + [Case("Softmax", Random((3, n), t)) for t in FLOATS for n in (1, 1000, 5003)]
    + [Case("Softmax", given([[1e4, 0, -np.inf], [-3e38, -3e38, -3e38]])), Case("Softmax", Random((0, 4)))]
)
