"""Show how memory and time behave over many shapes, many sessions, large inputs and large graphs."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import models
import peers
from harness import Graph, Random, weight


def show_growth(title: str, count: int, step: Callable[[int], object]) -> None:
    """Print the memory in use after each fifth of the steps."""
    figures = []
    for number in range(1, count + 1):
        step(number)
        if number % (count // 5) == 0:
            figures.append(f"{peers.host_megabytes():.0f}/{peers.device_megabytes():.0f}")
    print(f"{title}, host/GPU MB: {' '.join(figures)}", flush=True)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def layers(count: int, width: int) -> bytes:
    g = Graph()
    x, factor = g.value(Random((1, width))), g.value(weight((width, width)))
    for _ in range(count):
        x = g.Softmax(g.MatMul(x, factor))
    return g.model(x).SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "gpu"), default=peers.default_device())
    provider = peers.our_provider(parser.parse_args().device)

    small, wide = peers.open_session(layers(8, 8), provider), layers(2, 512)
    order = np.random.default_rng(0).permutation(10_000) + 1
    show_growth("10,000 shapes", 10_000, lambda n: small.run(None, {"v0": np.ones((order[n - 1], 8), np.float32)}))
    feeds = {"v0": np.ones((4, 512), np.float32)}
    show_growth("1,000 sessions", 1000, lambda _: peers.open_session(wide, provider).run(None, feeds))

    for nodes in (10_000, 100_000):
        model, x = layers(nodes // 2, 2), {"v0": np.ones((1, 2), np.float32)}
        first = seconds(lambda m=model, x=x: peers.open_session(m, provider).run(None, x))
        print(f"{nodes} nodes: {first:.2f} s to a result")

    for batch, length in ((4, 50), (40, 50), (4, 500)):
        session, inputs = peers.open_session(models.exported("minilm"), provider), models.feeds("minilm", batch, length)
        session.run(None, models.feeds("minilm", 1, 1))
        before = peers.host_megabytes() + peers.device_megabytes()
        best = min(seconds(lambda s=session, x=inputs: s.run(None, x)) for _ in range(5))
        grown = peers.host_megabytes() + peers.device_megabytes() - before
        print(f"MiniLM {batch}x{length}: {1e3 * best:.2f} ms, {grown:.0f} MB more than at 1x1")

    time.sleep(0.5)
    start = time.process_time()
    time.sleep(1)
    print(f"Idle for a second: {1e3 * (time.process_time() - start):.1f} ms of CPU time")


if __name__ == "__main__":
    main()
