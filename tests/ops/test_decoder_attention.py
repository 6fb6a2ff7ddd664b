"""GroupQueryAttention with its caches by reference and by value, and the packed forms of attention."""

import ml_dtypes
import numpy as np
import pytest

from harness import (
    Case,
    Graph,
    Random,
    assert_close,
    bf16,
    f16,
    f32,
    f64,
    given,
    i32,
    i64,
    partitions,
    session,
    table,
    weight,
)

MS = {"domain": "com.microsoft"}


def angles(pairs, dtype, rows=700):
    turns = weight((rows, pairs), f32, -3, 3)
    return np.cos(turns).astype(dtype), np.sin(turns).astype(dtype)


def attention(totals, new, room, size=16, heads=(4, 2), dtype=f32, packed=False, pairs=0, more=(), **attributes):
    batch = len(totals)
    widths = [heads[0] + 2 * heads[1]] if packed else [heads[0], heads[1], heads[1]]
    qkv = [Random((batch, new, count * size), dtype, -1, 1) for count in widths] + [None, None] * packed
    pasts = [Random((batch, heads[1], room, size), dtype, -1, 1) for _ in range(2)]
    lengths = given(np.array(totals) - 1, i32), given(max(totals), i32)
    tables = angles(pairs, dtype) if pairs else (None, None)
    attributes |= {"num_heads": heads[0], "kv_num_heads": heads[1], "do_rotary": int(pairs > 0)} | MS
    return Case("GroupQueryAttention", *qkv, *pasts, *lengths, *tables, *more, outputs=3, roundings=6, **attributes)


def group_cases():
    for dtype in (f32, f16, bf16):
        yield attention([6], 1, 5, dtype=dtype, pairs=8)
        yield attention([70], 70, 0, 64, dtype=dtype, packed=True, pairs=32)
        yield attention([650], 1, 660, 128, (6, 2), dtype, pairs=16, rotary_interleaved=1)
        yield attention([230], 90, 140, 80, dtype=dtype, local_window_size=77)
        yield attention([300, 2, 41], 1, 299, 40, (3, 1), dtype, local_window_size=270, softcap=2.0, scale=0.7)
        yield attention([4100, 257], 1, 4099, 64, (8, 2), dtype, packed=True)
        yield attention([129, 256, 1], 1, 300, 80, (16, 1), dtype, pairs=32, more=(None, None, weight((16,), dtype)))
        yield attention([600], 1, 599, 8, (17, 1), dtype)
        yield attention([11, 4], 11, 0, dtype=dtype, pairs=8)
        yield attention([20], 9, 11, dtype=dtype, more=(None, None, weight((4,), dtype)))
    yield attention([9], 3, 6, 264, (2, 2), smooth_softmax=1)
    yield attention([9], 2, 7, more=(None, Random((1, 1, 2, 9))))
    yield attention([9, 5], 1, 8, pairs=8, more=(Random((2, 1), i64, 0, 99),))
    yield attention([9], 9, 0, pairs=8, more=(Random((1, 9), i64, 0, 99),))


test_group_query_attention = table(group_cases())


@pytest.mark.parametrize("by_reference", [True, False])
def test_norms_of_the_heads(by_reference, backend):
    scales = [weight((16,), low=low) for low in (0, 0.5)]
    fused, apart = Graph(), Graph()
    for g in (fused, apart):
        q, k, v = (g.value(Random((1, 3, 32))) for _ in range(3))
        rest = [Random((1, 2, 4, 16)), Random((1, 2, 4, 16)), np.array([6], i32), np.array(7, i32), *angles(8, f32)]
        if g is apart:
            q, k = (
                g.Reshape(g.SimplifiedLayerNormalization(g.Reshape(x, [-1, 16]), scale, epsilon=1e-6), [1, 3, 32])
                for x, scale in zip((q, k), scales, strict=True)
            )
        rest += [None] * 5 + scales if g is fused else []
        g.results = g.GroupQueryAttention(q, k, v, *rest, outputs=3, num_heads=2, kv_num_heads=2, do_rotary=1, **MS)
    results = (
        session(g.model(*g.results[: 1 + 2 * by_reference]), backend).run(None, g.feeds()) for g in (fused, apart)
    )
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, roundings=4)


@pytest.mark.parametrize(("last", "total"), [(-1, 6), (6, 6), (7, 8), (2**31 - 1, 6), (0, 0)])
def test_impossible_lengths(last, total, backend):
    case = attention([6], 1, 5)
    ours, feeds = session(case.graph.model(*case.outputs), backend), case.graph.feeds()
    with pytest.raises(Exception, match=r"GroupQueryAttention_0.*tokens"):
        ours.run(None, feeds | {"v5": np.array([last], i32), "v6": np.array(total, i32)})


def test_a_position_beyond_the_angles(backend):
    case = attention([701], 1, 700, pairs=8)
    with pytest.raises(Exception, match=r"GroupQueryAttention_0.*700"):
        session(case.graph.model(*case.outputs), backend).run(None, case.graph.feeds())


def softmax_attention(q, k, v, seen):
    """Of [tokens, heads, size]."""
    k, v = (x.astype(f64).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp(np.einsum("qhd,khd->hqk", q.astype(f64), k) / q.shape[2] ** 0.5) * seen
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v).reshape(len(q), -1)


def test_paged_attention(backend):
    Case("PagedAttention", Random((1,))).skip_if_unknown()
    starts, pasts, pages = [0, 3, 4], [2, 6], np.array([[4, 1, -1], [0, 3, -1]], i32)
    g = Graph()
    tensors = [Random(shape, f16, -1, 1) for shape in [(4, 32), (4, 16), (4, 16), (5, 4, 2, 8), (5, 4, 2, 8)]]
    tables = [given(x, i32) for x in (starts, pasts, pages)]
    outputs = g.PagedAttention(*tensors, *tables, outputs=3, num_heads=4, kv_num_heads=2, **MS)
    y, *presents = session(g.model(*outputs, with_shapes=True), backend).run(None, g.feeds())
    q, k, v, *caches = list(g.feeds().values())[:5]
    for sequence, past in enumerate(pasts):
        own = slice(*starts[sequence : sequence + 2])
        at = np.arange(past + own.stop - own.start)
        rows = pages[sequence, at // 4], at % 4
        for cache, new in zip(caches, (k, v), strict=True):
            cache[rows[0][past:], rows[1][past:]] = new[own].reshape(-1, 2, 8)
        expected = softmax_attention(q[own].reshape(-1, 4, 8), caches[0][rows], caches[1][rows], at <= at[past:, None])
        assert_close(y[own], expected, roundings=3)
    np.testing.assert_array_equal(presents, caches)


def packed(q, k, v):
    owners = np.array([0, 1, 1, 1, 2, 2])
    return softmax_attention(*(x.reshape(6, 2, 8) for x in (q, k, v)), owners == owners[:, None])


def quantised(layers, bits, block):
    for columns, depth in layers:
        scales = (6, columns, depth // block) if block else (6, columns)
        yield weight((6, columns, depth * bits // 8), np.dtype("u1"), 0, 255)
        yield weight(scales, low=0) / 2**bits
        yield weight((6, columns))


def other_cases():
    r = Random
    offsets, starts = np.zeros((3, 3), i32), np.array([0, 1, 4, 6], i32)
    yield Case(
        "PackedMultiHeadAttention",
        *[r((6, 16))] * 3,
        None,
        offsets,
        starts,
        num_heads=2,
        expect=packed,
        roundings=4,
        **MS,
    )
    for layout in (0, 1):
        sections = {"mrope_section": [4, 2, 2], "mrope_layout": layout, "num_heads": 2}
        yield Case("MRotaryEmbedding", r((2, 3, 32)), r((3, 2, 3), i64, 0, 99), *angles(8, f32), **sections, **MS)
    yield Case("GatedAdd", r((2, 3, 5)), r((2, 3, 5)), r((2, 3, 1)), **MS)
    for activation in ("silu", "sigmoid"):
        yield Case("GatedRMSNorm", r((2, 3, 12)), weight((4,)), r((2, 3, 12)), activation=activation, **MS)
    yield Case("LinearAttentionGate", r((2, 3, 4)), weight((4,)), weight((4,)), r((2, 3, 4)), outputs=2, **MS)
    small, decay = {"low": -0.5, "high": 0.5}, {"low": -1, "high": 0}
    for queries, keys in [(4, 2), (2, 2), (1, 1)]:
        qkv = r((2, 5, queries * 4)), r((2, 5, keys * 4), **small), r((2, 5, 6))
        rest = r((2, 2, 4, 3)), r((2, 5, 2), **decay), r((2, 5, 2), low=0, high=1)
        yield Case("LinearAttention", *qkv, *rest, outputs=2, q_num_heads=queries, kv_num_heads=2, roundings=10, **MS)
    taps = weight((4, 1, 3))
    yield Case("CausalConvWithState", r((2, 4, 5)), taps, weight((4,)), r((2, 4, 4)), outputs=2, dilation=2, **MS)
    yield Case("CausalConvWithState", r((2, 5, 2, 2)), taps, None, r((2, 2, 2, 2)), outputs=2, channels_last=1, **MS)
    yield Case(
        "VarlenCausalConvWithState", r((6, 4)), taps, starts, None, r((3, 4, 2)), outputs=2, activation="silu", **MS
    )
    delta = {"outputs": 2, "qk_l2_norm": 1, "beta_activation": "sigmoid", "roundings": 10} | MS
    for gate in ("softplus", "sigmoid"):
        gates = r((6, 4)), r((6, 4)), r((3, 4, 3, 8)), weight((4,)), weight((4,), low=0)
        yield Case(
            "GatedDeltaNet", r((6, 2, 8)), r((6, 2, 8)), r((6, 4, 3)), starts, *gates, gate_activation=gate, **delta
        )
    gates = r((2, 3, 4), **decay), r((2, 3, 4)), r((2, 4, 3, 8))
    yield Case("GatedDeltaNet", r((2, 3, 2, 8)), r((2, 3, 2, 8)), r((2, 3, 4, 3)), None, *gates, **delta)
    yield Case("GatedDeltaNet", r((2, 3, 44)), None, None, None, *gates, **delta)

    swiglu = {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": 1.7,
        "activation_beta": 1.0,
        "swiglu_limit": 3.0,
    }
    for tokens in (1, 9):
        routed, common = (r((tokens, 32)), r((tokens, 6))), {"k": 2, "roundings": 30} | MS
        second = weight((6, 32, 64)), weight((6, 32))
        for activation in ("relu", "gelu", "silu"):
            yield Case("MoE", *routed, weight((6, 64, 32)), None, *second, activation_type=activation, **common)
        first = weight((6, 128, 32)), weight((6, 128))
        yield Case("MoE", *routed, *first, *second, normalize_routing_weights=1, **swiglu, **common)
        for bits, block in [(4, 0), (8, 0), (4, 16)]:
            sizes = {"expert_weight_bits": bits, "weights_prepacked": 0} | ({"block_size": block} if block else {})
            yield Case("QMoE", *routed, *quantised([(128, 32), (32, 64)], bits, block), **sizes, **swiglu, **common)

    codes = weight((5, 32), np.dtype("u1"), 0, 255)
    scales = weight((5, 4), low=0.5).astype(ml_dtypes.float8_e4m3fn)
    fp4 = np.stack([codes & 15, codes >> 4], 2).reshape(5, 64).view(ml_dtypes.float4_e2m1fn).astype(f32)
    yield Case(
        "MatMulBlockQuantizedFp4Weight",
        r((3, 64), f16),
        codes,
        scales.view("u1"),
        np.array(0.5, f32),
        roundings=4,
        expect=lambda a: a @ (fp4 * scales.astype(f32).repeat(16, 1) / 2).T,
        **MS,
    )
    fp8 = weight((5, 40)).astype(ml_dtypes.float8_e4m3fn)
    yield Case(
        "MatMulBlockQuantizedFp8Weight",
        r((3, 40), f16),
        fp8,
        weight((5, 3)),
        block_size=16,
        roundings=4,
        expect=lambda a: a @ (fp8.astype(f32) * weight((5, 3)).repeat(16, 1)[:, :40]).T,
        **MS,
    )


test_other_layers = table(other_cases())


def test_experts_that_may_be_packed_are_declined_on_a_gpu(tuned):
    codes, scales = weight((2, 32, 16), np.dtype("u1"), 0, 255), weight((2, 32))
    case = Case("QMoE", Random((1, 32)), Random((1, 2)), codes, scales, None, codes, scales, k=1, **MS)
    ours = session(case.graph.model(*case.outputs), tuned, whole=False)
    assert len(partitions(ours)) == (tuned["device"] == "cpu")
