"""Time the provider beside its peers, from host input to host output, each in a fresh process."""

import argparse
import dataclasses
import json
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import models
import peers
from peers import Case, Runner, device_megabytes

Figures = dict[str, float]

COLUMNS = ["steady ms", "first ms", "unseen ms", "stream ms", "8 threads x", "host MB", "device MB", "error"]
DEFAULT_CASES = {
    "cpu": [f"{name}:fp32:1" for name in ("minilm", "bert", "vit", "resnet50", "mobilenetv3")],
    "gpu": [f"{name}:fp16:1" for name in ("minilm", "bert", "vit", "resnet50")] + ["bert:fp16:32", "resnet50:fp16:32"],
}
# Of the output's largest value, against the fp32 model on ONNX Runtime's CPU provider.
LARGEST_ERROR = {"fp32": 2e-4, "fp16": 5e-2}
WARM_UP_RUNS = {"cpu": 3, "gpu": 50}
SECONDS = {"cpu": 3.0, "gpu": 0.4}
SPAWN = multiprocessing.get_context("spawn")

_peer: peers.Peer


def parse_case(text: str) -> Case:
    name, precision, shape = text.split(":")
    batch, _, length = shape.partition("x")
    if name not in models.ARCHITECTURES or precision not in LARGEST_ERROR:
        raise ValueError(text)
    return Case(name, precision, int(batch), int(length or 128))


def milliseconds(run: Runner, feeds: models.Feeds) -> float:
    start = time.perf_counter()
    run(feeds)
    return 1e3 * (time.perf_counter() - start)


def times_for(seconds: float, run: Runner, inputs: list[models.Feeds]) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 5:
        times.append(milliseconds(run, inputs[len(times) % len(inputs)]))
    return times


def expected_output(case: Case) -> np.ndarray:
    wide = dataclasses.replace(case, precision="fp32")
    feeds = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in case.feeds().items()}
    return peers.OnnxRuntime(wide, "cpu").load()(feeds)


def prepare(name: str, case: Case, device: str) -> None:
    global _peer
    _peer = peers.PEERS[name](case, device)


def serving_figures(run: Runner, case: Case, inputs: list[models.Feeds]) -> Figures:
    """Time 500 requests of random lengths, then find the gain from calling with eight threads at once."""
    lengths = np.random.default_rng(0).integers(8, 513, 500)
    requests = [dataclasses.replace(case, length=int(length)).feeds() for length in lengths]
    stream = sum(milliseconds(run, feeds) for feeds in requests)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            together = sum(pool.map(lambda _: len(times_for(0.3, run, inputs)), range(8)))
    return {"stream ms": stream, "8 threads x": together / len(times_for(0.3, run, inputs))}


def measure(expected: np.ndarray, serving: bool) -> Figures:
    case, device = _peer.case, _peer.device
    inputs = [case.feeds(seed) for seed in range(4)]
    idle_memory = device_megabytes() if device == "gpu" else 0
    start = time.perf_counter()
    run = _peer.load()
    first_output = run(inputs[0])
    figures = {"first ms": 1e3 * (time.perf_counter() - start)}
    for index in range(WARM_UP_RUNS[device]):
        run(inputs[index % len(inputs)])
    # What a padded position holds differs between implementations, and means nothing.
    kept = inputs[0]["attention_mask"] == 1 if "attention_mask" in inputs[0] else ...
    difference = np.abs(np.stack([first_output[kept], run(inputs[0])[kept]]) - expected[kept])
    figures["error"] = float(difference.max() / np.abs(expected).max())
    if not figures["error"] <= LARGEST_ERROR[case.precision]:
        raise RuntimeError(f"the output is off by {figures['error']:.1e} of its scale")

    figures["steady ms"] = float(np.median(times_for(SECONDS[device], run, inputs)))
    figures["host MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        20 if sys.platform == "darwin" else 10
    )
    if device == "gpu":
        figures["device MB"] = device_megabytes() - idle_memory
    if isinstance(_peer, peers.CompiledTorch):
        return {name: figures[name] for name in ("steady ms", "error")}
    if _peer.takes_any_shape and models.ARCHITECTURES[case.model].is_text:
        shorter = [dataclasses.replace(case, length=max(case.length - step, 1)) for step in range(1, 6)]
        figures["unseen ms"] = float(np.median([milliseconds(run, other.feeds()) for other in shorter]))
        if serving and case.batch == 1:
            figures |= serving_figures(run, case, inputs)
    return figures


def compare(
    cases: list[Case], names: list[str], device: str, jobs: int, serving: bool
) -> dict[str, dict[str, Figures]]:
    """Prepare `jobs` processes at once, but time each one while the others wait."""
    with ProcessPoolExecutor(jobs, SPAWN) as pool:
        files = {(case.model, precision) for case in cases for precision in ("fp32", case.precision)}
        list(pool.map(models.exported, *zip(*files, strict=True)))
        expected = dict(zip(cases, pool.map(expected_output, cases), strict=True))
    results: dict[str, dict[str, Figures]] = {str(case): {} for case in cases}
    pairs = [(case, name) for case in cases for name in names]
    print(f"{'':22}{'':10}" + "".join(f"{column:>12}" for column in COLUMNS))
    for first in range(0, len(pairs), jobs):
        with ExitStack() as stack:
            workers = {pair: stack.enter_context(ProcessPoolExecutor(1, SPAWN)) for pair in pairs[first : first + jobs]}
            ready = [worker.submit(prepare, name, case, device) for (case, name), worker in workers.items()]
            failures = [future.exception() for future in ready]
            for ((case, name), worker), failure in zip(workers.items(), failures, strict=True):
                outcome = None if failure else worker.submit(measure, expected[case], serving)
                if failure := failure or outcome.exception():
                    row = f"  failed: {str(failure)[:200]}"
                else:
                    figures = results[str(case)][name] = outcome.result()
                    row = "".join(f"{figures[column]:12.4g}" if column in figures else " " * 12 for column in COLUMNS)
                worker.shutdown()
                print(f"{case!s:22}{name:10}{row}", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=parse_case, help="for example bert:fp16:32x128 or resnet50:fp32:1")
    parser.add_argument("--device", choices=DEFAULT_CASES, default=peers.default_device())
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, help="all that are present by default")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to prepare at once")
    parser.add_argument("--serving", action="store_true", help="also time a stream of lengths, and eight threads")
    parser.add_argument("--json", type=Path, help="where to save the figures")
    arguments = parser.parse_args()
    cases = arguments.cases or [parse_case(text) for text in DEFAULT_CASES[arguments.device]]
    names = arguments.peers or peers.present(arguments.device)
    results = compare(cases, names, arguments.device, arguments.jobs, arguments.serving)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    sys.exit(any(len(row) < len(names) for row in results.values()))


if __name__ == "__main__":
    main()
