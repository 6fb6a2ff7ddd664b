import numpy as np
import pytest

from harness import Case, Random, f16, f32, given, i64, session, table, u8, weight

IMAGE = Random((2, 3, 7, 9))
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]

test_resize = table(
    [
        Case("Resize", IMAGE, None, *target, mode=mode, coordinate_transformation_mode=transform, roundings=4)
        for target in [(np.array([1, 1, 2, 3], f32),), (None, [2, 3, 4, 13])]
        for mode in ("nearest", "linear", "cubic")
        for transform in TRANSFORMS
    ]
    + [
        Case("Resize", IMAGE, None, None, [3, 4], axes=[2, 3], mode=mode, antialias=1, exclude_outside=1, roundings=4)
        for mode in ("linear", "cubic")
    ]
    + [Case("Resize", Random((1, 2, 5, 5), t, 0, 99), None, None, [1, 2, 8, 3]) for t in (u8, f16)]
    + [
        Case(op, IMAGE, np.array([1, 1, 2, scale], f32), mode=mode, opset=opset, roundings=2)
        for op, opset, scale in [("Upsample", 9, 1.5), ("Resize", 10, 0.6)]
        for mode in ("nearest", "linear")
    ]
)

test_sampling = table(
    [
        Case(
            "GridSample",
            IMAGE,
            Random((2, 4, 5, 2), low=-1.6, high=1.6),
            mode=mode,
            padding_mode=padding,
            align_corners=align,
            roundings=8,
        )
        for mode, padding in [(m, p) for m in ("linear", "nearest") for p in ("zeros", "border", "reflection")]
        + [("cubic", "zeros")]
        for align in (0, 1)
    ]
    + [
        Case("GridSample", IMAGE, given([[[[1e30, 0], [-np.inf, 0]]]] * 2), expect=lambda *_: np.zeros((2, 3, 1, 2))),
        Case(
            "DeformConv",
            Random((2, 4, 6, 5)),
            weight((6, 2, 3, 2)),
            Random((2, 24, 3, 4)),
            weight((6,)),
            Random((2, 12, 3, 4)),
            group=2,
            offset_group=2,
            strides=[2, 1],
            pads=[1, 0, 1, 0],
            roundings=8,
        ),
    ]
)

BOXES = np.array([[0, 0, 5, 4], [1.5, 2.2, 8, 6.5], [3, 3, 3, 3], [-2, -2, 12, 9]], f32)

test_regions = table(
    [
        Case(
            "RoiAlign",
            IMAGE,
            BOXES,
            given([0, 1, 1, 0], i64),
            output_height=2,
            output_width=3,
            sampling_ratio=ratio,
            mode=mode,
            coordinate_transformation_mode=transform,
            roundings=4,
        )
        for ratio in (0, 2)
        for mode, transform in [("avg", "half_pixel"), ("max", "output_half_pixel")]
    ]
    + [Case("MaxRoiPool", IMAGE, np.c_[[0, 1, 1, 0], BOXES].astype(f32), pooled_shape=[2, 3], spatial_scale=0.8)]
)

test_normalisers = table(
    [Case("LRN", IMAGE, size=size, alpha=0.3) for size in (1, 3, 5)]
    + [Case("MeanVarianceNormalization", IMAGE, roundings=4), Case("LpNormalization", IMAGE, axis=1, p=1)]
)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize(("corner", "image"), [(0, -1), (0, 2), (np.nan, 0), (np.inf, 0)])
def test_impossible_regions(corner, image, ratio, backend):
    case = Case("RoiAlign", IMAGE, given([[corner, 0, 3, 3]]), given([image], i64), sampling_ratio=ratio)
    with pytest.raises(Exception, match=r"RoiAlign_0.*(index|box)"):
        session(case.graph.model(*case.outputs), backend).run(None, case.graph.feeds())


test_extremes = table(
    [
        Case(
            "GridSample",
            IMAGE,
            given([[[[3e38, -np.inf]]]] * 2),
            padding_mode="border",
            expect=lambda x, _: x[..., :1, -1:],
        ),
        Case("Resize", Random((2, 400, 3)), None, None, [2, 3, 5], mode="linear", antialias=1, roundings=20),
    ]
)
