from harness import Case, Random, bf16, f16, f32, f64, i8, table, u8, weight

CONVOLUTIONS = [
    ((2, 3, 11, 9), (5, 3, 3, 3), {}),
    ((1, 3, 20, 20), (16, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    ((2, 64, 9, 9), (72, 64, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((1, 128, 15, 13), (136, 128, 3, 3), {"pads": [0, 1, 2, 1]}),
    ((2, 32, 8, 8), (80, 32, 1, 1), {}),
    ((1, 32, 9, 9), (16, 32, 1, 1), {"strides": [2, 2]}),
    ((1, 8, 12, 12), (8, 8, 3, 2), {"dilations": [2, 3], "pads": [2, 0, 1, 3]}),
    ((2, 6, 8, 7), (9, 2, 3, 3), {"group": 3}),
    ((2, 19, 9, 17), (19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    ((1, 32, 14, 21), (32, 1, 5, 5), {"group": 32, "strides": [2, 2], "pads": [2, 2, 2, 2]}),
    ((2, 5, 70, 150), (5, 1, 3, 4), {"group": 5, "strides": [2, 3], "dilations": [2, 2], "pads": [2, 7, 1, 0]}),
    ((1, 3, 4000), (3, 1, 9), {"group": 3, "pads": [4, 4]}),
    ((1, 4, 9, 9), (8, 1, 3, 3), {"group": 4}),
    ((1, 4, 8, 9), (4, 4, 3, 4), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ((1, 4, 8, 9), (4, 4, 3, 4), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ((1, 4, 8, 9), (4, 4, 3, 4), {"auto_pad": "VALID"}),
    ((2, 16, 50), (24, 16, 5), {"dilations": [3], "pads": [6, 6]}),
    ((1, 4, 5, 6, 7), (6, 2, 2, 3, 2), {"group": 2, "pads": [1, 0, 1, 0, 1, 1]}),
    ((1, 2, 3, 4, 3, 4), (3, 2, 2, 2, 2, 2), {}),
    ((0, 3, 5, 5), (2, 3, 3, 3), {}),
]

TRANSPOSED = [
    ((2, 4, 5, 6), (4, 3, 3, 3), {}),
    ((1, 8, 5, 6), (8, 8, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 4, 5, 6), (4, 3, 3, 2), {"strides": [2, 3], "output_padding": [1, 2], "group": 2}),
    ((1, 2, 5, 5), (2, 3, 3, 3), {"strides": [2, 2], "dilations": [2, 3], "pads": [2, 0, 1, 3]}),
    ((1, 2, 5, 5), (2, 3, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((1, 2, 5, 5), (2, 3, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 3, 3), (2, 3, 3, 3), {"strides": [3, 2], "output_shape": [8, 6]}),
    ((1, 4, 300), (4, 2, 16), {"strides": [8], "pads": [4, 4]}),
    ((1, 2, 3, 3, 3), (2, 2, 2, 2, 2), {"strides": [2, 1, 2]}),
]

POOLS = [
    ((2, 19, 11, 24), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ((1, 8, 8, 8), {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    ((1, 3, 6, 7), {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}),
    ((1, 3, 9, 9), {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 1, 0, 1]}),
    ((1, 3, 7, 8), {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 71, 139), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}),
    ((2, 3, 30), {"kernel_shape": [4], "strides": [3]}),
    ((1, 2, 5, 6, 7), {"kernel_shape": [2, 3, 2], "pads": [1, 1, 0, 0, 1, 1]}),
]

test_convolutions = table(
    [
        Case("Conv", Random(x, t), weight(w, t), weight(w[:1], t), opset=22, roundings=2, **attributes)
        for x, w, attributes in CONVOLUTIONS
        for t in (f32, f16, bf16)
    ]
    + [Case("Conv", Random(x), Random(w), opset=7, roundings=2, **attributes) for x, w, attributes in CONVOLUTIONS]
    + [Case("Conv", Random((1, 4, 6, 6), f64), weight((6, 2, 3, 3), f64), group=2, pads=[1, 0, 0, 1])]
    + [
        Case("ConvTranspose", Random(x, t), weight(w, t), weight((w[1] * a.get("group", 1),), t), roundings=2, **a)
        for x, w, a in TRANSPOSED
        for t in (f32, f16)
    ]
)

test_pooling = table(
    [Case(op, Random(x, t), opset=22, **a) for op in ("MaxPool", "AveragePool") for x, a in POOLS for t in (f32, f16)]
    + [Case("AveragePool", Random(x), count_include_pad=1, opset=22, **a) for x, a in POOLS]
    + [Case("MaxPool", Random(x), outputs=2, storage_order=order, **a) for x, a in POOLS for order in (0, 1)]
    + [Case("MaxPool", Random(POOLS[0][0], t, -99, 99), **POOLS[0][1]) for t in (i8, u8, f64)]
    + [Case("LpPool", Random(x), p=p, **a) for x, a in POOLS[:2] for p in (2, 3)]
    + [Case(f"Global{op}Pool", Random((2, 9, 7, 5), t)) for op in ("Average", "Max", "Lp") for t in (f32, f16)]
)


test_windows_beyond_the_input = table(
    [
        *(Case(op, Random((1, 2, 1, 1)), kernel_shape=[2, 2], strides=[2, 2]) for op in ("MaxPool", "AveragePool")),
        Case("MaxPool", Random((1, 2, 2, 2)), kernel_shape=[3, 3]),
        Case(
            "ConvTranspose", Random((1, 8, 4, 4)), weight((8, 8, 3, 3)), dilations=[60, 2], strides=[1, 3], roundings=4
        ),
        Case(
            "ConvTranspose",
            Random((2, 4, 5, 4)),
            weight((4, 3, 3, 2)),
            dilations=[300, 5],
            strides=[2, 3],
            pads=[1, 0, 2, 3],
            output_padding=[1, 2],
            group=2,
            roundings=4,
        ),
        Case("ConvTranspose", Random((1, 8, 1, 1)), weight((8, 8, 1, 1)), strides=[20000, 20000], roundings=4),
    ]
)
