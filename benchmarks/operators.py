"""Time single operators on awkward shapes and strides, beside ONNX Runtime's CPU provider."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import onnxruntime_ep_mlx
from harness import Graph, Random, assert_close, cpu_session, i8, i64, session, u8, weight

R = Random
CASES: dict[str, Callable[[Any], str]] = {
    "Add 1": lambda g: g.Add(R((1,)), R((1,))),
    "Add 513x1031": lambda g: g.Add(R((513, 1031)), R((513, 1031))),
    "Mul 61x127x67 by 61x1x67": lambda g: g.Mul(R((61, 127, 67)), R((61, 1, 67))),
    "Add 100003x3 and 3": lambda g: g.Add(R((100003, 3)), R((3,))),
    "Where 701x703": lambda g: g.Where(R((701, 703), np.dtype(bool)), R((701, 703)), R((703,))),
    "Gelu 127x3071": lambda g: g.Gelu(R((127, 3071))),
    "Tanh 127x3071": lambda g: g.Tanh(R((127, 3071))),
    "Transpose 1021x769": lambda g: g.Transpose(R((1021, 769))),
    "Transpose NCHW to NHWC": lambda g: g.Transpose(R((2, 35, 75, 77)), perm=[0, 2, 3, 1]),
    "Slice backwards by 2": lambda g: g.Slice(R((701, 1403)), [-1], [-9999], [1], [-2]),
    "Concat 2x 4099x37": lambda g: g.Concat(R((4099, 37)), R((4099, 37)), axis=1),
    "Gather 2001 rows of 385": lambda g: g.Gather(weight((5003, 385)), R((2001,), i64, 0, 5002)),
    "ReduceSum rows 1031x769": lambda g: g.ReduceSum(R((1031, 769), low=0), [1]),
    "ReduceMax columns 1031x769": lambda g: g.ReduceMax(R((1031, 769)), [0]),
    "ReduceMean 31x67x5x71 over 0, 2": lambda g: g.ReduceMean(R((31, 67, 5, 71), low=0), [0, 2]),
    "Softmax 1543x197": lambda g: g.Softmax(R((1543, 197))),
    "Softmax 7x21x4099 over 1": lambda g: g.Softmax(R((7, 21, 4099)), axis=1),
    "LayerNorm 509x771": lambda g: g.LayerNormalization(R((509, 771)), weight((771,)), weight((771,))),
    "MatMul 127x769x1031": lambda g: g.MatMul(R((127, 769)), weight((769, 1031))),
    "MatMul 1x2051x1031": lambda g: g.MatMul(R((1, 2051)), weight((2051, 1031))),
    "MatMul 24 of 97x65x99": lambda g: g.MatMul(R((24, 97, 65)), R((24, 65, 99))),
    "Conv 3x3 35 to 67": lambda g: g.Conv(R((1, 35, 57, 59)), weight((67, 35, 3, 3)), pads=[1] * 4),
    "Conv depthwise 5x5": lambda g: g.Conv(R((1, 72, 57, 59)), weight((72, 1, 5, 5)), group=72, pads=[2] * 4),
    "Conv 1-D dilated": lambda g: g.Conv(R((1, 96, 2001)), weight((96, 96, 7)), dilations=[3], pads=[9, 9]),
    "ConvTranspose 4x4 by 2": lambda g: g.ConvTranspose(R((1, 48, 33, 35)), weight((48, 24, 4, 4)), strides=[2, 2]),
    "MaxPool 3x3 by 2": lambda g: g.MaxPool(R((1, 67, 113, 111)), kernel_shape=[3, 3], strides=[2, 2]),
    "ArgMax 127x8191": lambda g: g.ArgMax(R((127, 8191)), axis=1),
    "Cast 1031x769 to int8": lambda g: g.Cast(R((1031, 769)), to=3),
    "CumSum 509x771": lambda g: g.CumSum(R((509, 771), low=0), 1),
    "DynamicQuantizeLinear 509x771": lambda g: g.DynamicQuantizeLinear(R((509, 771)), outputs=3)[0],
    "Einsum 24 of 97x65x99": lambda g: g.Einsum(R((24, 97, 65)), R((24, 99, 65)), equation="bqd,bkd->bqk"),
    "GridSample 32x57x59": lambda g: g.GridSample(R((1, 32, 57, 59)), R((1, 61, 63, 2), low=-1, high=1)),
    "GRU 101 steps of 130": lambda g: g.GRU(
        R((101, 1, 67)), *(weight((1, 390, n)) / 9 for n in (67, 130)), hidden_size=130
    ),
    "InstanceNorm 67x57x59": lambda g: g.InstanceNormalization(R((1, 67, 57, 59)), weight((67,)), weight((67,))),
    "LogSoftmax 127x4099": lambda g: g.LogSoftmax(R((127, 4099))),
    "LRN 67x57x59": lambda g: g.LRN(R((1, 67, 57, 59)), size=5),
    "LSTM 101 steps of 130": lambda g: g.LSTM(
        R((101, 1, 67)), *(weight((1, 520, n)) / 9 for n in (67, 130)), hidden_size=130
    ),
    "MatMulInteger 127x769x1031": lambda g: g.MatMulInteger(
        R((127, 769), u8, 0, 255), weight((769, 1031), i8, -60, 60)
    ),
    "NonZero 509x771": lambda g: g.NonZero(R((509, 771), np.dtype(bool))),
    "Pad reflect 67x57x59": lambda g: g.Pad(R((1, 67, 57, 59)), [0, 0, 3, 3] * 2, mode="reflect"),
    "Resize linear 35x57x59 by 2": lambda g: g.Resize(R((1, 35, 57, 59)), None, None, [1, 35, 114, 118], mode="linear"),
    "Resize nearest 35x57x59 by 2": lambda g: g.Resize(R((1, 35, 57, 59)), None, None, [1, 35, 114, 118]),
    "RoiAlign 101 boxes": lambda g: g.RoiAlign(
        R((1, 67, 57, 59)),
        np.sort(weight((101, 4), low=0, high=56)),
        [0] * 101,
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    ),
    "ScatterND 509 rows of 771": lambda g: g.ScatterND(R((1031, 771)), np.arange(509)[:, None] * 2, R((509, 771))),
    "STFT 5 s in frames of 400": lambda g: g.STFT(R((1, 80000, 1)), 160, weight((400,))),
    "TopK 50 of 7x50257": lambda g: g.TopK(R((7, 50257)), [50], outputs=2)[0],
}


def microseconds(runner: Any, feeds: dict[str, np.ndarray]) -> float:
    # The other session's threads spin for a while after its last run.
    time.sleep(0.1)
    times = []
    end = time.perf_counter() + 0.1
    while (start := time.perf_counter()) < end:
        runner.run(None, feeds)
        times.append(time.perf_counter() - start)
    return 1e6 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", nargs="?", default="", help="of the cases to run")
    prefix = parser.parse_args().prefix
    onnxruntime_ep_mlx.register_execution_provider_library()
    ratios = []
    print(f"{'':34}{'mlx us':>10}{'ort us':>10}{'speed-up':>10}")
    for name in (name for name in CASES if name.startswith(prefix)):
        graph = Graph()
        model, feeds = graph.model(CASES[name](graph)), graph.feeds()
        sessions = session(model, {"device": "cpu"}, optimise=True), cpu_session(model, optimise=True)
        assert_close(*(each.run(None, feeds)[0] for each in sessions), roundings=100)
        ours, theirs = np.median([[microseconds(each, feeds) for each in sessions] for _ in range(3)], axis=0)
        ratios.append(theirs / ours)
        print(f"{name:34}{ours:10.1f}{theirs:10.1f}{ratios[-1]:10.2f}")
    print(f"{'geometric mean':54}{np.exp(np.mean(np.log(ratios))):10.2f}")


if __name__ == "__main__":
    main()
