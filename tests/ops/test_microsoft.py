import numpy as np
import pytest

from harness import (
    FLOATS,
    Case,
    Given,
    Graph,
    Random,
    bf16,
    check,
    f16,
    f32,
    f64,
    given,
    i32,
    run,
    session,
    table,
    weight,
)


def ms(op, *inputs, **rest):
    return Case(op, *inputs, domain="com.microsoft", **rest)


def sigmoid(z):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-z.astype(f64)))


def gated(x, z):
    return x * sigmoid(z).astype(x.dtype)


def spread(dtype):
    return np.r_[np.linspace(-8, 8, 201), -1000, 1000].astype(dtype)


# In half precision the rounding of each stage makes the result exact.
test_staged_roundings = table(
    [
        ms(
            "QuickGelu",
            Given(x),
            expect=lambda _, x=x: gated(x, x.dtype.type(f32.type(1.702)) * x),
            roundings=x.itemsize // 4,
        )
        for x in map(spread, FLOATS)
    ]
    + [
        ms(
            "ScaledSiLU",
            Given(x),
            np.array(0.3, f32),
            roundings=x.itemsize // 4,
            expect=lambda wide, t=x.dtype: gated(*[(wide * f32.type(0.3)).astype(t)] * 2),
        )
        for x in map(spread, (f32, f16, bf16))
    ]
    + [
        ms("ScaledSiLU", given([1, np.nan], t), alpha=2.0, expect=lambda _, y=y: [y, np.nan], roundings=0)
        for t, y in ((f32, 1.7615940570831299), (f16, 1.76171875), (bf16, 1.7578125))
    ]
    + [ms("ScaledSiLU", given([3, -3], f16), np.array(0, bf16), expect=lambda _: [0, 0], roundings=0)]
)


def test_bias_add_keeps_its_roundings_after_a_product(backend):
    g = Graph()
    bias = weight((8,), f16)
    sums = g.MatMul(Random((2, 9, 8), f16), np.eye(8, dtype=f16))
    result = g.BiasAdd(sums, bias, Random((2, 9, 8), f16), domain="com.microsoft")
    check(g, [result], backend, expect=lambda x, skip: (x.astype(f16) + bias) + skip.astype(f16), roundings=0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (ms("BiasAdd", Random((2, 3, 4)), weight((4,)), Random((1, 3, 4))), r"skip must have shape \[2, 3, 4\]"),
        (ms("ScaledSiLU", Random((2,)), Random((1,))), "scale must have rank 0"),
        (ms("IsAllFinite", Random((2,)), isnan_only=1, isinf_only=1), "both"),
    ],
)
def test_errors(case, message, backend):
    case.skip_if_unknown()
    with pytest.raises(Exception, match=message):
        run(session(case.graph.model(*case.outputs), backend), case.graph.feeds())


test_is_all_finite = table(
    ms("IsAllFinite", Random((5,), t), given([], t), given([1, bad], t), expect=lambda *_, y=finite: y, **flags)
    for t in (f16, f32)
    for bad, flags, finite in [
        (2, {}, True),
        (np.nan, {}, False),
        (-np.inf, {}, False),
        (np.inf, {"isnan_only": 1}, True),
        (np.nan, {"isnan_only": 1}, False),
        (np.nan, {"isinf_only": 1}, True),
        (np.inf, {"isinf_only": 1}, False),
    ]
)

X, C = Random((2, 5, 16), low=-1, high=1), weight((16,))
KEY_MASKS = [None, given([5, 2], i32), given([4, 5, 1, 0], i32), given([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]], i32)]
PAST = Random((2, 2, 3, 8))

test_attention = table(
    [ms("Attention", X, weight((16, 48)), weight((48,)), mask, num_heads=2, roundings=8) for mask in KEY_MASKS]
    + [
        ms(
            "Attention",
            X,
            weight((16, 40)),
            weight((40,)),
            None,
            None,
            Random((1, 2, 5, 5)),
            num_heads=2,
            qkv_hidden_sizes=[16, 16, 8],
            scale=0.3,
            roundings=8,
        ),
        ms(
            "Attention",
            X,
            weight((16, 48)),
            weight((48,)),
            None,
            Random((2, 2, 2, 3, 8)),
            num_heads=2,
            unidirectional=1,
            outputs=2,
            roundings=8,
        ),
        ms("MultiHeadAttention", X, X, X, weight((48,)), KEY_MASKS[3], num_heads=2, roundings=4),
        ms("MultiHeadAttention", X, PAST, PAST, num_heads=2, roundings=4),
        ms(
            "MultiHeadAttention",
            X,
            X,
            X,
            None,
            None,
            Random((2, 1, 5, 8)),
            PAST,
            PAST,
            num_heads=2,
            unidirectional=1,
            outputs=3,
            roundings=4,
        ),
    ]
    + [
        ms("RotaryEmbedding", X, positions, weight((9, 4)), weight((9, 4), low=0), interleaved=interleaved)
        for positions in ([2], Random((2, 5), np.dtype("i8"), 0, 8))
        for interleaved in (0, 1)
    ]
)


def group_norm(x, *terms, silu=False):
    x = x + sum(terms)
    groups = x.reshape(2, -1, 4, 4)
    y = ((groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(
        x.shape
    ) * C + C
    return y * sigmoid(y) if silu else y


IMAGE, IDS, FILTERS = Random((2, 3, 5, 16)), Random((2, 5), i32, 0, 1), weight((4, 1, 1, 16))

test_layers = table(
    [
        ms("Gelu", X),
        ms("BiasGelu", X, C),
        ms("FastGelu", X, C),
        ms("SkipLayerNormalization", X, X, C, C, C, roundings=4),
        ms("SkipSimplifiedLayerNormalization", X, Random((5, 16)), C, roundings=4),
        Case("SimplifiedLayerNormalization", X, C, roundings=4),
        ms(
            "EmbedLayerNormalization",
            IDS,
            IDS,
            weight((7, 16)),
            weight((9, 16)),
            weight((2, 16)),
            C,
            C,
            KEY_MASKS[3],
            outputs=3,
            roundings=4,
        ),
        ms("GroupNorm", IMAGE, C, C, groups=4, activation=1, expect=lambda x: group_norm(x, silu=True), roundings=4),
        ms(
            "SkipGroupNorm",
            IMAGE,
            C,
            C,
            IMAGE,
            C,
            groups=4,
            activation=0,
            expect=lambda x, skip: group_norm(x, skip, C),
            roundings=4,
        ),
        ms("NhwcConv", IMAGE, FILTERS, expect=lambda x: x @ FILTERS[:, 0, 0].T, roundings=4),
        ms(
            "FusedConv",
            IMAGE,
            weight((4, 3, 3, 3)),
            weight((4,)),
            activation="Clip",
            activation_params=[-1.0, 2.0],
            roundings=4,
        ),
        ms(
            "FusedConv",
            IMAGE,
            weight((3, 3, 1, 1)),
            weight((3,)),
            IMAGE,
            activation="LeakyRelu",
            activation_params=[0.2],
            roundings=8,
        ),
        ms("FusedGemm", Random((3, 4)), weight((5, 4)), transB=1, activation="Relu", roundings=2),
        ms("FusedMatMul", X, X, transB=1, alpha=0.5, roundings=2),
        ms("FusedMatMul", Random((4, 2, 3)), Random((2, 4, 5)), transA=1, transBatchA=1, roundings=2),
        ms("CDist", Random((4, 3)), Random((5, 3)), metric="euclidean", roundings=4),
        ms("Inverse", Given(np.diag(np.array([0, 1], f32))), expect=lambda x: x * np.nan),
        ms(
            "MultiHeadAttention",
            *(Random((1, 3, 4)) for _ in range(3)),
            None,
            np.array([2, 0, 3, 0, 3], i32),
            num_heads=2,
            roundings=4,
        ),
        ms("Inverse", Given(weight((3, 4, 4)) + 3 * np.eye(4, dtype=f32)), roundings=2),
    ]
)
