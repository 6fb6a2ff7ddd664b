import numpy as np

from harness import Case, Random, boolean, f16, f32, f64, given, i32, i64, table, weight


def recurrent(op, direction, lengths, dtype=f32, **attributes):
    gates, sides = {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 1 + (direction == "bidirectional")
    weights = [weight((sides, gates * 5, *rest), dtype, -0.5, 0.5) for rest in ((4,), (5,))]
    states = [Random((sides, 3, 5), dtype, -1, 1)] * (1 + (op == "LSTM"))
    inputs = [Random((6, 3, 4), dtype), *weights, weight((sides, gates * 10), dtype), lengths, *states]
    peepholes = [weight((sides, 15), dtype)] * (op == "LSTM")
    return Case(
        op, *inputs, *peepholes, hidden_size=5, direction=direction, outputs=1 + len(states), roundings=20, **attributes
    )


test_recurrence = table(
    [
        recurrent(op, direction, lengths)
        for op in ("RNN", "GRU", "LSTM")
        for direction in ("forward", "reverse", "bidirectional")
        for lengths in (None, given([6, 1, 4], i32))
    ]
    + [
        recurrent("GRU", "bidirectional", None, linear_before_reset=1, clip=0.7),
        recurrent("LSTM", "forward", None, input_forget=1, clip=0.7),
        recurrent("LSTM", "forward", None, f16),
        recurrent("LSTM", "forward", None, activations=["HardSigmoid", "ScaledTanh", "Softsign"],
                  activation_alpha=[0.3, 0.9], activation_beta=[0.4, 1.2]),
    ]
)  # fmt: skip


def softmax_attention(q, k, v, bias=0):
    scores = q.astype(f64) @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5 + bias
    weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def heads(positions, size, dtype=f32):
    return Random((2, 3, positions, size), dtype, -1, 1)


BLIND = np.array([[True, False, True, True], [False] * 4], boolean)

test_attention = table(
    [
        case
        for t in (f32, f16, f64)
        for case in [
            Case("Attention", heads(5, 512, t), heads(7, 512, t), heads(7, 512, t), Random((3, 1, 7), t), opset=23,
                 expect=softmax_attention, roundings=8),
            Case("Attention", heads(2, 8, t), heads(4, 8, t), heads(4, 8, t), BLIND, opset=23, roundings=4,
                 expect=lambda q, k, v: softmax_attention(q, k, v, np.where(BLIND, 0, -np.inf))),
            # Without a past, one causal query sees only the first key.
            Case("Attention", heads(1, 8, t), heads(4, 8, t), heads(4, 8, t), is_causal=1, opset=23,
                 expect=lambda q, k, v: v[:, :, :1]),
        ]
    ]
)  # fmt: skip


def einsum(equation, *shapes, dtype=f32):
    operands = [Random(shape, dtype, 0, 3) for shape in shapes]
    return Case("Einsum", *operands, equation=equation, expect=lambda *x: np.einsum(equation, *x), roundings=2)


test_einsum = table(
    [
        einsum("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        einsum("...ij, ...jk", (2, 1, 3, 4), (5, 4, 2)),
        einsum("ab,bc,cd->da", (2, 3), (3, 4), (4, 5), dtype=i64),
        einsum("iji,k->kj", (3, 2, 3), (4,)),
        einsum("ij,ij->", (1, 3), (4, 3)),
        einsum("Ba", (2, 3)),
        einsum(",i->i", (), (3,)),
        einsum("ij,jk", (2, 0), (0, 3)),
    ]
)


test_an_empty_sequence = table(
    [
        Case(
            "GRU",
            Random((2, 2, 3)),
            weight((1, 6, 3)),
            weight((1, 6, 2)),
            None,
            given([0, 2], i32),
            Random((1, 2, 2)),
            hidden_size=2,
            outputs=2,
            roundings=4,
        )
    ]
)
