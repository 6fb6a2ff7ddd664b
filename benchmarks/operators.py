"""Time single operators on awkward shapes and strides, small and large, beside ONNX Runtime's own provider."""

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

import peers
from harness import Graph, Random, assert_close, i8, i64, u8, weight

R = Random
boolean = np.dtype(bool)

# `n` gives the size of an axis in the large case, and about a tenth of it in the small one.
CASES: dict[str, Callable[[Any, Callable[[int], int]], str]] = {
    "Add 513x1031": lambda g, n: g.Add(R((n(513), 1031)), R((n(513), 1031))),
    "Mul 61x127x67 by 61x1x67": lambda g, n: g.Mul(R((n(61), 127, 67)), R((n(61), 1, 67))),
    "Add 100003x3 and 3": lambda g, n: g.Add(R((n(100003), 3)), R((3,))),
    "Where 701x703": lambda g, n: g.Where(R((n(701), 703), boolean), R((n(701), 703)), R((703,))),
    "Gelu 127x3071": lambda g, n: g.Gelu(R((n(127), 3071))),
    "Tanh 127x3071": lambda g, n: g.Tanh(R((n(127), 3071))),
    "Transpose 1021x769": lambda g, n: g.Transpose(R((n(1021), 769))),
    "Transpose NCHW to NHWC": lambda g, n: g.Transpose(R((2, 35, n(75), 77)), perm=[0, 2, 3, 1]),
    "Slice backwards by 2": lambda g, n: g.Slice(R((n(701), 1403)), [-1], [-9999], [1], [-2]),
    "Concat 2x 4099x37": lambda g, n: g.Concat(R((n(4099), 37)), R((n(4099), 37)), axis=1),
    "Gather 2001 rows of 385": lambda g, n: g.Gather(weight((5003, 385)), R((n(2001),), i64, 0, 5002)),
    "ReduceSum rows 1031x769": lambda g, n: g.ReduceSum(R((n(1031), 769), low=0), [1]),
    "ReduceMax columns 1031x769": lambda g, n: g.ReduceMax(R((n(1031), 769)), [0]),
    "ReduceMean 31x67x5x71 over 0, 2": lambda g, n: g.ReduceMean(R((n(31), 67, 5, 71), low=0), [0, 2]),
    "Softmax 1543x197": lambda g, n: g.Softmax(R((n(1543), 197))),
    "Softmax 7x21x4099 over 1": lambda g, n: g.Softmax(R((7, 21, n(4099))), axis=1),
    "LayerNorm 509x771": lambda g, n: g.LayerNormalization(R((n(509), 771)), weight((771,)), weight((771,))),
    "MatMul 127x769x1031": lambda g, n: g.MatMul(R((n(127), 769)), weight((769, 1031))),
    "MatMul 1x2051x1031": lambda g, n: g.MatMul(R((1, n(2051))), weight((n(2051), 1031))),
    "MatMul 24 of 97x65x99": lambda g, n: g.MatMul(R((n(24), 97, 65)), R((n(24), 65, 99))),
    "Conv 3x3 35 to 67": lambda g, n: g.Conv(R((1, 35, n(57), 59)), weight((67, 35, 3, 3)), pads=[1] * 4),
    "Conv depthwise 5x5": lambda g, n: g.Conv(R((1, 72, n(57), 59)), weight((72, 1, 5, 5)), group=72, pads=[2] * 4),
    "Conv 1-D dilated": lambda g, n: g.Conv(R((1, 96, n(2001))), weight((96, 96, 7)), dilations=[3], pads=[9, 9]),
    "ConvTranspose by 2": lambda g, n: g.ConvTranspose(R((1, 48, n(33), 35)), weight((48, 24, 4, 4)), strides=[2, 2]),
    "MaxPool 3x3 by 2": lambda g, n: g.MaxPool(R((1, 67, n(113), 111)), kernel_shape=[3, 3], strides=[2, 2]),
    "ArgMax 127x8191": lambda g, n: g.ArgMax(R((n(127), 8191)), axis=1),
    "Cast 1031x769 to int8": lambda g, n: g.Cast(R((n(1031), 769)), to=3),
    "CumSum 509x771": lambda g, n: g.CumSum(R((n(509), 771), low=0), 1),
    "DynamicQuantizeLinear 509x771": lambda g, n: g.DynamicQuantizeLinear(R((n(509), 771)), outputs=3)[0],
    "Einsum 24 of 97x65x99": lambda g, n: g.Einsum(R((n(24), 97, 65)), R((n(24), 99, 65)), equation="bqd,bkd->bqk"),
    "GridSample 32x57x59": lambda g, n: g.GridSample(R((1, 32, n(57), 59)), R((1, n(61), 63, 2), low=-1, high=1)),
    "GRU 101 steps of 130": lambda g, n: g.GRU(R((n(101), 1, 67)), *recurrent_weights(3), hidden_size=130),
    "InstanceNorm 67x57x59": lambda g, n: g.InstanceNormalization(R((1, 67, n(57), 59)), *[weight((67,))] * 2),
    "LogSoftmax 127x4099": lambda g, n: g.LogSoftmax(R((n(127), 4099))),
    "LRN 67x57x59": lambda g, n: g.LRN(R((1, 67, n(57), 59)), size=5),
    "LSTM 101 steps of 130": lambda g, n: g.LSTM(R((n(101), 1, 67)), *recurrent_weights(4), hidden_size=130),
    "MatMulInteger 127x769x1031": lambda g, n: g.MatMulInteger(
        R((n(127), 769), u8, 0, 255), weight((769, 1031), i8, -60, 60)
    ),
    "NonZero 509x771": lambda g, n: g.NonZero(R((n(509), 771), boolean)),
    "Pad reflect 67x57x59": lambda g, n: g.Pad(R((1, 67, n(57), 59)), [0, 0, 3, 3] * 2, mode="reflect"),
    "Resize linear by 2": lambda g, n: g.Resize(R((1, 35, n(57), 59)), None, TWICE, mode="linear"),
    "Resize nearest by 2": lambda g, n: g.Resize(R((1, 35, n(57), 59)), None, TWICE),
    "RoiAlign 101 boxes": lambda g, n: g.RoiAlign(
        R((1, 67, 57, 59)),
        np.sort(weight((n(101), 4), low=0, high=56)),
        [0] * n(101),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
    ),
    "ScatterND 509 rows of 771": lambda g, n: g.ScatterND(
        R((2 * n(509), 771)), np.arange(n(509))[:, None] * 2, R((n(509), 771))
    ),
    "STFT 5 s in frames of 400": lambda g, n: g.STFT(R((1, n(80000), 1)), 160, weight((400,))),
    "TopK 50 of 7x50257": lambda g, n: g.TopK(R((7, n(50257))), [50], outputs=2)[0],
    "Log-mel front end": lambda g, n: log_mel(g, R((1, n(80000), 1))),
}
SIZES: dict[str, Callable[[int], int]] = {"small": lambda size: size // 10 | 1, "large": int}
TWICE = np.array([1, 1, 2, 2], np.float32)


def recurrent_weights(gates: int) -> list[np.ndarray]:
    return [weight((1, 130 * gates, depth)) / 9 for depth in (67, 130)]


def log_mel(g: Any, samples: Random) -> str:
    power = g.ReduceSumSquare(g.STFT(samples, 160, g.HannWindow(400)), [-1], keepdims=0)
    return g.Log(g.Max(g.MatMul(power, g.MelWeightMatrix(80, 400, 16000, 0.0, 8000.0)), 1e-10))


def microseconds(runner: Any, feeds: dict[str, np.ndarray], seconds: float) -> float:
    # The other session's threads spin for a while after its last run.
    time.sleep(seconds)
    times = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        runner.run(None, feeds)
        times.append(time.perf_counter() - start)
    return 1e6 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", nargs="?", default="", help="of the cases to run")
    parser.add_argument("--device", choices=("cpu", "gpu"), default=peers.default_device())
    arguments = parser.parse_args()
    providers = peers.our_provider(arguments.device), peers.their_provider(arguments.device)
    seconds, rounds, warm_up = (0.05, 9, 1) if arguments.device == "cpu" else (0.01, 1, 34)
    cases = {f"{name}, {size}": (build, n) for name, build in CASES.items() for size, n in SIZES.items()}
    cases["One node, small"] = lambda g, _: g.Add(R((1,)), R((1,))), int
    rows, failures = [], []
    for name, (build, n) in ((name, case) for name, case in cases.items() if name.startswith(arguments.prefix)):
        graph = Graph()
        model, feeds = graph.model(build(graph, n)).SerializeToString(), graph.feeds()
        sessions = [peers.open_session(model, provider) for provider in providers]
        for _ in range(warm_up):
            sessions[0].run(None, feeds)
        try:
            assert_close(*(each.run(None, feeds)[0] for each in sessions), roundings=300)
        except AssertionError as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:200]}")
        # Neighbouring measurements share whatever else the machine is doing.
        pairs = np.array([[microseconds(each, feeds, seconds) for each in sessions] for _ in range(rounds)])
        rows.append((np.median(pairs[:, 1] / pairs[:, 0]), name, *np.median(pairs, axis=0)))
    print(f"{'':40}{'mlx us':>10}{'ort us':>10}{'speed-up':>10}")
    for ratio, name, ours, theirs in sorted(rows):
        print(f"{name:40}{ours:10.1f}{theirs:10.1f}{ratio:10.2f}")
    for size in SIZES:
        ratios = [row[0] for row in rows if row[1].endswith(size)] or [np.nan]
        print(f"{f'Geometric mean, {size}':60}{np.exp(np.mean(np.log(ratios))):10.2f}")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
