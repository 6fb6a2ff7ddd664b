"""Bad input gives an error that names the node and the values, and spoils nothing."""

import numpy as np
import pytest

from harness import RUNS, Case, Graph, Random, assert_close, f32, given, i32, i64, reference, session, weight


def ones(*shape):
    return np.ones(shape, f32)


CASES = {
    "inner dimensions": ("MatMul", [Random((2, 3)), weight((3, 4))], ones(2, 5), r"MatMul_0.*\[2, 5\].*5 and 3"),
    "scalar factor": ("MatMul", [Random((2, 3)), weight((3, 4))], ones(), "MatMul_0.*scalar"),
    "broadcast": ("Add", [Random((2, 3)), weight((3,))], ones(2, 4), r"Add_0.*\[2, 4\].*\[3\]"),
    "rank": ("Conv", [Random((1, 2, 5, 5)), weight((4, 2, 3, 3))], ones(2, 5, 5), r"Conv_0.*\[2, 5, 5\]"),
    "channels": ("Conv", [Random((1, 2, 5, 5)), weight((4, 2, 3, 3))], ones(1, 3, 5, 5), r"Conv_0.*\[1, 3, 5, 5\]"),
    "reshape": ("Reshape", [Random((2, 3)), [3, 2]], ones(7), r"Reshape_0.*\[7\]"),
    "high index": ("Gather", [weight((5, 8)), Random((3,), i64, -5, 4)], np.array([0, 5, 1]), "Gather_0.*index 5 "),
    "low index": ("Gather", [weight((5, 8)), Random((3,), i32, -5, 4)], np.array([0, 1, -6], i32), "Gather_0.*-6"),
    "huge index": ("Gather", [weight((5, 8)), Random((3,), i64, 0, 4)], np.array([2**40, 1, 1]), f"Gather_0.*{2**40}"),
    "empty groups": (
        "GatedRMSNorm",
        [np.ones((2, 4), f32), Random((4,)), np.ones((2, 4), f32)],
        ones(0),
        "empty parts",
    ),
    "negative length": ("ReverseSequence", [ones(3, 2), Random((2,), i64, 0, 3)], np.array([1, -1]), "Sequence_0.*-1"),
    "zero divisor": ("Div", [[6, 7], Random((2,), i64, 1, 3)], np.array([1, 0]), "Div_0.*zero"),
}


@pytest.mark.parametrize(("op", "inputs", "bad", "message"), CASES.values(), ids=CASES)
def test_error_then_right_result(op, inputs, bad, message, backend):
    g = Graph()
    model = g.model(getattr(g, op)(*inputs, domain="com.microsoft" * op.startswith("Gated")))
    ours, theirs = session(model, backend), reference(model)
    for seed in range(RUNS):
        feeds = g.feeds(seed)
        with pytest.raises(Exception, match=message):
            ours.run(None, dict.fromkeys(feeds, bad))
        assert_close(ours.run(None, feeds)[0], theirs(feeds)[0])


MS = {"domain": "com.microsoft"}
BACKWARDS, HEADS, ANGLES = given([[-1]], i64), Random((1, 1, 1, 8)), ones(5, 4)
UNFIT = [
    Case("TensorScatter", Random((1, 4, 2)), Random((1, 1, 2)), given([-1], i64), opset=24),
    Case("MaxUnpool", Random((1, 1, 1)), given([[[-1]]], i64), kernel_shape=[2]),
    Case("GRU", Random((2, 1, 1)), ones(1, 3, 1), ones(1, 3, 1), None, given([-1], i32), hidden_size=1),
    Case("RotaryEmbedding", HEADS, ANGLES, ANGLES, BACKWARDS, opset=23),
    Case("RotaryEmbedding", HEADS, BACKWARDS, ANGLES, ANGLES, **MS),
    Case("RotaryEmbedding", HEADS, ones(5, 3), ones(5, 3), given([[0]], i64), opset=23),
    Case("EmbedLayerNormalization", given([[-1]], i32), None, ANGLES, ANGLES, None, ones(4), ones(4), outputs=2, **MS),
    Case("MultiHeadAttention", *(Random((1, 2, 4)) for _ in range(3)), ones(20), num_heads=1, **MS),
    Case("BiasSplitGelu", Random((1, 1, 3)), ones(3), **MS),
    Case("LinearRegressor", Random((1, 2)), coefficients=[1.0] * 4, domain="ai.onnx.ml"),
]


@pytest.mark.parametrize("case", UNFIT, ids=lambda case: case.name)
def test_what_neither_wraps_nor_is_cut_to_fit(case, backend):
    ours = session(case.graph.model(*case.outputs), backend)
    with pytest.raises(Exception, match=f"{case.op}_0"):
        ours.run(None, case.graph.feeds())
