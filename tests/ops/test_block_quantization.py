import ml_dtypes
import numpy as np
import pytest

from harness import Case, Graph, Random, bf16, check, f16, f32, f64, i32, i64, session, table, u8, weight

MS = {"domain": "com.microsoft"}


def unpacked(codes, bits):
    return (codes[..., None] >> np.arange(0, 8, bits, dtype=u8) & (2**bits - 1)).reshape(len(codes), -1)


class Factor:
    def __init__(self, depth, columns, bits=4, block=32, dtype=f32, zeros=None, shuffled=False):
        blocks = -(-depth // block)
        codes = weight((columns, blocks, block * bits // 8), u8, 0, 255)
        scales = (weight((columns, blocks)) / 2**bits).astype(dtype)
        groups = np.arange(depth, dtype=i32) // block
        if shuffled:
            np.random.default_rng(0).shuffle(groups)
        given, offsets = None, np.full((columns, blocks), 2.0 ** (bits - 1))
        if zeros == "packed":
            given = weight((columns, -(-blocks * bits // 8)), u8, 0, 255)
            offsets = unpacked(given, bits).astype(f64)
        elif zeros:
            given = offsets = weight((columns, blocks), dtype, 0, 2**bits)
        self.matrix = ((unpacked(codes, bits)[:, :depth] - offsets.astype(f64)[:, groups]) * scales[:, groups]).T
        self.inputs = codes, scales, given, groups if shuffled else None
        self.attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block} | MS


def product(rows, depth, columns, dtype=f32, **format):
    factor, bias = Factor(depth, columns, dtype=dtype, **format), weight((columns,), dtype)
    return Case(
        "MatMulNBits",
        Random((*rows, depth), dtype),
        *factor.inputs,
        bias,
        expect=lambda a: a @ factor.matrix + bias,
        roundings=6,
        **factor.attributes,
    )


def cases():
    for dtype in (f32, f16):
        for bits in (2, 4, 8):
            for rows, block, zeros in [((), 16, "packed"), ((2,), 32, None), ((2, 20), 128, "float")]:
                yield product(rows, 200, 37, dtype, bits=bits, block=block, zeros=zeros)
        for rows in (1, 5, 19):
            yield product((rows,), 576, 50, dtype)
        yield product((1,), 5152, 17, dtype, zeros="packed", block=64)
        yield product((101,), 64, 70, dtype, block=256)
        yield product((3,), 64, 9, dtype, shuffled=True, zeros="packed")
        yield product((0,), 64, 9, dtype)
    indices = Random((2, 3), i64, -7, 6)
    for bits in (2, 4, 8):
        data, scales = weight((7, 64 * bits // 8), u8, 0, 255), weight((7, 4))
        for zeros in (None, weight((7, bits // 2), u8, 0, 255)):
            yield Case("GatherBlockQuantized", data, indices, scales, zeros, bits=bits, block_size=16, **MS)
    nibbles = weight((40, 7, 3), np.dtype("i1"), -8, 7).astype(ml_dtypes.int4)
    for axis in (0, 1):
        axes = {"gather_axis": axis, "quantize_axis": 0, "block_size": 16}
        yield Case("GatherBlockQuantized", nibbles, indices, weight((3, 7, 3)), nibbles[:3], **axes, **MS)


test_operator = table(cases())


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "int4", "int4 with zeros", "int8"])
@pytest.mark.parametrize(("rows", "width", "inner"), [(1, 64, 4512), (3, 2336, 96), (8, 160, 44), (8, 4800, 32)])
def test_a_gated_layer_of_few_rows(rows, width, inner, kind, backend):
    dtype = bf16 if kind == "bfloat16" else f16
    g = Graph(23)

    def linear(x, depth, columns, number):
        """Return the product and its matrix. Weights of different shapes have different values."""
        if "float" in kind:
            matrix = (weight((depth, columns + number))[:, :columns] / depth**0.5).astype(dtype)
            return g.MatMul(x, matrix), matrix.astype(f64)
        factor = Factor(depth, columns, int(kind[3]), dtype=dtype, zeros="float" if "zeros" in kind else None)
        codes, scales, zeros, _ = factor.inputs
        shrink = 2.0 ** -(np.log2(depth) // 2 + number)
        return g.MatMulNBits(x, codes, scales * dtype.type(shrink), zeros, **factor.attributes), factor.matrix * shrink

    x, scale = g.value(Random((1, rows, width), dtype)), weight((width,), dtype)
    normed = g.RMSNormalization(x, scale)
    (gate, first), (up, second) = (linear(normed, width, inner, number) for number in (0, 1))
    hidden = g.Mul(g.Mul(gate, g.Sigmoid(gate)), up)
    down, third = linear(hidden, inner, width, 0)

    def expect(x):
        normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale.astype(f64)
        return x + (normed @ first / (1 + np.exp(-normed @ first)) * (normed @ second)) @ third

    check(g, [g.Add(x, down)], backend, expect, roundings=3)


def test_gathering_out_of_range_gives_zeros(backend):
    g = Graph()
    y = g.GatherBlockQuantized(
        weight((7, 8), u8, 0, 255), Random((4,), i64, 7, 99), weight((7, 1)), block_size=16, **MS
    )
    check(g, [y], backend, expect=lambda _: np.zeros((4, 16)))


def test_weights_that_change_and_an_epilogue(backend):
    g, factor = Graph(), Factor(64, 64)
    x, codes = g.value(Random((2, 64))), Random(factor.inputs[0].shape, u8, 0, 255)
    check(g, [g.Relu(g.Add(g.MatMulNBits(x, codes, factor.inputs[1], **factor.attributes), x))], backend, roundings=10)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("rows", [1, 2, 11])
def test_accuracy_level_4_errs_no_more_than_int8_must(bits, rows, backend):
    g, factor = Graph(), Factor(200, 37, bits, zeros="packed")
    ours = session(
        g.model(g.MatMulNBits(Random((rows, 200)), *factor.inputs, accuracy_level=4, **factor.attributes)), backend
    )
    a = g.feeds()["v0"]
    expected = a @ factor.matrix
    assert np.linalg.norm(ours.run(None, {"v0": a})[0] - expected) < 0.006 * np.linalg.norm(expected)
    a[0, 70] = np.nan
    assert np.isnan(ours.run(None, {"v0": a})[0][0]).all()
