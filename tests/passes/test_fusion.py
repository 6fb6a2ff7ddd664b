"""Each pattern is fused, each near miss is not, and both give the right result."""

import re

import numpy as np
import onnxruntime as ort
import pytest

from harness import Graph, Random, check, weight


def gelu(g, x, divisor=2**0.5):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, divisor)), 1.0)), 0.5)


def tanh_gelu(g, x):
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


def layer_norm(g, x, axis=-1, centre=None, shape=(16,)):
    centered = g.Sub(x, g.ReduceMean(x, [centre or axis]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centered, 2.0), [axis]), 1e-5))
    return g.Add(g.Mul(g.Div(centered, deviation), weight(shape)), weight(shape, low=0))


def channels(g, x):
    return g.Transpose(x, perm=[0, 2, 1])


def rms_norm(g, x):
    return g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 1e-6))))


def linear(g, x, low=-1):
    return g.Add(g.MatMul(x, weight((16, 16), low=low)), weight((16,)))


def attention(g, x, axis=-1):
    weights = g.Softmax(g.Div(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), 16.0), axis=axis)
    return [g.MatMul(weights, x), weights]


def rotation(g, x, second=(8, 16), sign=-1):
    late, early = (g.Slice(x, [start], [stop], [-1]) for start, stop in (second, (0, 8)))
    turned = g.Concat(g.Neg(late) if sign < 0 else late, early, axis=-1)
    return g.Add(g.Mul(x, weight((16,))), g.Mul(turned, weight((16,), low=0)))


def also_the_sums(g, x):
    sums = linear(g, x)
    return [g.Relu(sums), sums]


def conv_block(g, x):
    return g.Relu(g.Add(g.Conv(x, weight((5, 5, 3)), weight((5,)), pads=[1, 1]), x))


# What the plan must hold: exactly this list, or with "!" anything but that operation.
CASES = {
    "gelu": (gelu, "1 Activate"),
    "gelu with another constant": (lambda g, x: gelu(g, x, 1.4), "!Activate"),
    "tanh gelu": (tanh_gelu, "1 Activate"),
    "silu": (lambda g, x: g.Mul(x, g.Sigmoid(x)), "1 Activate"),
    "gate of another value": (lambda g, x: g.Mul(x, g.Sigmoid(g.Neg(x))), "!Activate"),
    "layer norm": (layer_norm, "1 Norm"),
    "norm over a short axis": (lambda g, x: layer_norm(g, x, 1), "!Norm"),
    "norm over channels": (lambda g, x: layer_norm(g, channels(g, x), 1, shape=(16, 1)), "1 Norm"),
    "channel norm scaled by position": (
        lambda g, x: layer_norm(g, channels(g, x), 1, shape=(5,)),
        "1 Add, 1 Multiply, 1 Norm",
    ),
    "norm centred along another axis": (lambda g, x: layer_norm(g, x, centre=1), "1 Mean, 1 Norm, 1 Subtract"),
    "rms norm": (rms_norm, "1 Norm"),
    "rotation": (rotation, "1 Add, 3 Multiply"),
    "rotation of other halves": (lambda g, x: rotation(g, x, (7, 15)), "1 Add, 1 Concatenate, 2 Multiply, 1 Negative"),
    "rotation without a sign": (lambda g, x: rotation(g, x, sign=1), "1 Add, 1 Concatenate, 2 Multiply"),
    "attention": (lambda g, x: attention(g, x)[0], "1 Attention"),
    "attention whose weights are read": (attention, "!Attention"),
    "softmax over the queries": (lambda g, x: attention(g, x, 1)[0], "!Attention"),
    "epilogue": (lambda g, x: gelu(g, g.Add(linear(g, x), x)), "1 Product"),
    "sums that are read": (also_the_sums, "1 Activate, 1 Product"),
    "residual after the activation": (lambda g, x: g.Add(g.Relu(linear(g, x)), x), "1 Add, 1 Product"),
    "projections": (lambda g, x: [linear(g, x, low) for low in (-1, -0.5, 0)], "1 Product"),
    "convolution": (conv_block, "1 Conv"),
    "shape arithmetic": (lambda g, x: g.Neg(g.Reshape(x, g.Div(g.Mul(g.Shape(x), [2]), [2]))), "1 Negative"),
}


@pytest.fixture
def informative_log():
    ort.set_default_logger_severity(1)
    yield
    ort.set_default_logger_severity(2)


@pytest.mark.parametrize(("build", "wanted"), CASES.values(), ids=CASES)
def test_pattern(build, wanted, backend, informative_log, capfd):
    g = Graph()
    outputs = build(g, g.value(Random((2, 5, 16))))
    check(g, [outputs] if isinstance(outputs, str) else outputs, backend, roundings=10)
    [plan] = re.findall(r"MLXExecutionProvider plans \[(.*)\]", capfd.readouterr().err)
    assert wanted[1:] not in plan if wanted.startswith("!") else plan == wanted
