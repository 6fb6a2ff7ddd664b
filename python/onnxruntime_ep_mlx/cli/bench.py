"""How fast a model runs, beside the other installed providers, each in a fresh process."""

import io
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnxruntime as ort
from rich.console import Console
from rich.table import Table

from .. import EP_NAME, register_execution_provider_library
from .inputs import Feeds, make_feeds
from .sessions import Progress, Report, open_session, read_model, traced

_COLUMNS = {
    "load_ms": "Load\nms",
    "first_ms": "First\nms",
    "p50_ms": "p50\nms",
    "p90_ms": "p90\nms",
    "p99_ms": "p99\nms",
    "runs_per_second": "Runs\n/s",
    "host_mb": "Host\nMB",
    "gpu_mb": "GPU\nMB",
    "copy_percent": "Copies\n%",
}


def _times(session: ort.InferenceSession, feeds: Feeds, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        session.run(None, feeds)
        times.append(1e3 * (time.perf_counter() - start))
    return times


def _gpu_megabytes() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    output = subprocess.run(query, capture_output=True, text=True).stdout if shutil.which(query[0]) else ""
    return sum(float(word) for word in output.split() if word.isdecimal())


def _peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # Linux's ru_maxrss would count the parent's peak too.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def _copy_percent(arguments: Namespace, feeds: Feeds) -> float:
    with traced(arguments.model, dict(arguments.option)) as (session, read_events):
        for _ in range(4):
            start = len(read_events())
            session.run(None, feeds)
        events = read_events()[start:]
    copies, whole = (sum(event["dur"] for event in events if event["cat"] == kind) for kind in ("copy", "run"))
    return float(100 * copies / (whole or 1))


def _measure(arguments: Namespace, provider: str, feeds: Feeds) -> list[Report]:
    if provider == EP_NAME:
        register_execution_provider_library()
    idle, start = _gpu_megabytes(), time.perf_counter()
    session = open_session(arguments.model, provider, dict(arguments.option))
    common = {"load_ms": 1e3 * (time.perf_counter() - start), "first_ms": _times(session, feeds, 0)[0]}
    rows = []
    for threads in arguments.threads:
        with ThreadPoolExecutor(threads) as pool:
            for seconds in (arguments.seconds / 2, arguments.seconds):
                start = time.perf_counter()
                times = np.concatenate(list(pool.map(_times, *([x] * threads for x in (session, feeds, seconds)))))
        row = {"threads": threads, "runs_per_second": len(times) / (time.perf_counter() - start)}
        rows.append(row | {f"p{rank}_ms": float(np.percentile(times, rank)) for rank in (50, 90, 99)})
    common |= {"host_mb": _peak_megabytes(), "gpu_mb": max(_gpu_megabytes() - idle, 0)}
    del session
    if provider == EP_NAME:
        common["copy_percent"] = _copy_percent(arguments, feeds)
    return [row | common for row in rows]


def _plot(rows: list[Report], dimension: str, path: Path, file: BinaryIO | None = None) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for provider, threads in dict.fromkeys((row["provider"], row["threads"]) for row in rows):
        own = [row for row in rows if (row["provider"], row["threads"]) == (provider, threads)]
        label = f"{provider.removesuffix('ExecutionProvider')}, threads: {threads}"
        if dimension:
            axes.plot([row["size"] for row in own], [row["p50_ms"] for row in own], "o-", label=label)
        else:
            axes.bar(label, own[0]["p50_ms"], label=label)
    axes.set_xlabel(dimension, parse_math=False)
    axes.set(ylabel="median ms", ylim=0)
    axes.legend()
    figure.savefig(file or path, format=path.suffix[1:] or None)


def run(arguments: Namespace, progress: Progress) -> Report:
    if arguments.plot:
        # Before the measurements, which a failure would waste.
        _plot([{"provider": "", "threads": 0, "p50_ms": 1}], "", arguments.plot, io.BytesIO())
        if not os.access(arguments.plot if arguments.plot.exists() else arguments.plot.parent, os.W_OK):
            raise ValueError(f"{arguments.plot} cannot be written")
    model = read_model(arguments.model)
    dimension, sizes = arguments.sweep or ("", [0])
    others = [name for name in ort.get_available_providers() if name not in (EP_NAME, "AzureExecutionProvider")]
    rows, skipped = [], {}
    for size in sizes:
        feeds = make_feeds(model, arguments, {dimension: size} if dimension else None)
        for provider in [EP_NAME, *others]:
            progress(f"timing {provider}")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                future = pool.submit(_measure, arguments, provider, feeds)
                if provider != EP_NAME and future.exception():
                    skipped[provider] = str(future.exception())
                else:
                    rows += [{"provider": provider, "size": size or None, **row} for row in future.result()]
    if arguments.plot:
        _plot(rows, dimension, arguments.plot)
    return {"ok": True, "dimension": dimension, "rows": rows, "skipped": skipped}


def show(report: Report, console: Console) -> None:
    rows = report["rows"]
    columns = {key: title for key, title in _COLUMNS.items() if any(row.get(key) for row in rows)}
    labels = {"size": report["dimension"], "threads": "Threads" * any(row["threads"] > 1 for row in rows)}
    columns = {key: title for key, title in labels.items() if title} | columns
    table = Table("Provider", *columns.values(), box=None)
    for row in rows:
        figures = (f"{row[key]:{'.0f' if row[key] >= 100 else '.3g'}}" if key in row else "" for key in columns)
        table.add_row(row["provider"].removesuffix("ExecutionProvider"), *figures)
    console.print(table)
    for provider, reason in report["skipped"].items():
        console.print(f"{provider} was skipped: {reason.splitlines()[0]}")
