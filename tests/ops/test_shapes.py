import numpy as np
from onnx import numpy_helper

from harness import Case, Random, bf16, boolean, f16, f32, f64, given, i8, i32, i64, table, u8

X = Random((2, 3, 4, 5))
END = np.iinfo(i64).max

test_shapes = table(
    [Case("Reshape", X, shape) for shape in ([-1], [0, -1, 5], [6, 20], given([4, 0, -1], i64))]
    + [Case("Flatten", X, axis=axis) for axis in (0, 1, -1, 4)]
    + [Case("Transpose", Random((3, 37, 21), t), perm=[0, 2, 1]) for t in (f32, f16, f64, u8, boolean)]
    + [Case("Shape", X, **span) for span in ({}, {"start": -2}, {"start": 1, "end": -1}, {"start": 3, "end": 1})]
    + [Case("DepthToSpace", Random((2, 8, 3, 5)), blocksize=2, mode=mode) for mode in ("DCR", "CRD")]
    + [
        Case("SpaceToDepth", Random((2, 3, 4, 6)), blocksize=2),
        Case("Reshape", Random((0, 3)), [3, 0], allowzero=1),
        Case("Transpose", X),
        Case("Squeeze", Random((1, 3, 1))),
        Case("Squeeze", Random((1, 3, 1)), [-1]),
        Case("Squeeze", Random((1, 3, 1)), axes=[0], opset=11),
        Case("Unsqueeze", X, [-1, 0]),
        Case("Unsqueeze", X, axes=[1, 3], opset=11),
        Case("Expand", Random((3, 1)), [2, 1, 4]),
        Case("Expand", Random((3, 1), bf16), [3, 0]),
        Case("Tile", X, [2, 1, 3, 2]),
        Case("Tile", X, [1, 0, 1, 1]),
        Case("Size", X),
        Case("Identity", X),
        Case("Dropout", X, outputs=2),
    ]
)

test_slicing = table(
    [
        Case("Slice", X, [start], [end], [-1], [step])
        for start in (0, -2, 9, -9)
        for end in (3, -1, -END)
        for step in (2, -1)
    ]
    + [
        Case("Concat", Random((2, 3), t), Random((2, 0), t), Random((2, 5), t), axis=-1)
        for t in (f32, f16, i8, boolean)
    ]
    + [Case("Pad", X, [0, 1, 2, 3, 1, 0, 3, 2], mode=mode) for mode in ("constant", "reflect", "edge", "wrap")]
    + [Case("Pad", X, [-1, 2, 1, -2], None, [2, -1], mode=mode) for mode in ("constant", "edge")]
    + [Case("Trilu", X, np.array(k), upper=upper) for k in (-1, 0, 9) for upper in (0, 1)]
    + [
        Case("Slice", X, given([1, 0], i64), given([END, -1], i64)),
        Case("Slice", X, starts=[1], ends=[1000], axes=[2], opset=9),
        Case("Slice", X, np.array([1], i32), np.array([3], i32), np.array([1], i32)),
        Case("Split", X, [1, 0, 4], axis=3, outputs=3),
        Case("Split", X, axis=3, num_outputs=2, outputs=2),
        Case("Split", X, axis=2, opset=13, outputs=2),
        Case("Split", X, axis=1, split=[2, 1], opset=11, outputs=2),
        Case("Pad", Random((2, 3), i64), [1, 0, 0, 2], Random((), i64)),
        Case("Pad", Random((2, 3)), pads=[1, 0, 0, 2], value=1.5, opset=7),
        Case("Pad", Random((3,)), [7, 8], mode="reflect", expect=lambda x: np.pad(x, (7, 8), "reflect")),
        Case("Pad", Random((0, 2)), [1, 0, 1, 0]),
    ]
)

test_generators = table(
    [
        Case("Range", *(given(x, t) for x in span))
        for t in (f32, f64, i32, i64)
        for span in ((1, 9, 3), (5, -4, -2), (3, 1, 1))
    ]
    + [
        Case(
            "Range",
            given(2**60, i64),
            given(2**60 + 3, i64),
            given(1, i64),
            expect=lambda *span: np.arange(3) + span[0],
        ),
        Case("ConstantOfShape", given([2, 3], i64)),
        Case("ConstantOfShape", given([], i64), value=numpy_helper.from_array(np.array([7], i8))),
        Case("ConstantOfShape", given([2, 0], i64), value=numpy_helper.from_array(np.array([True]))),
        Case("EyeLike", Random((3, 5)), k=1),
    ]
)

test_indexing = table(
    [
        Case("Gather", X, Random(shape, i64, -2, 1), axis=axis)
        for axis in (0, 2, -1)
        for shape in ((), (7,), (2, 3), (0,))
    ]
    + [Case("Gather", Random((50, 33), t), Random((2, 9), i32, -50, 49)) for t in (f16, f64, u8, boolean)]
    + [Case("GatherElements", X, Random((2, 2, 3, 5), i64, -2, 1), axis=axis) for axis in (0, 1, -1)]
    + [Case("GatherND", X, Random((2, 3, k), i64, -2, 1), batch_dims=b) for k in (1, 2) for b in (0, 1, 2)]
    + [Case("Gather", X, np.array(-1), axis=1), Case("Gather", X, [2, 0], axis=1)]
)
