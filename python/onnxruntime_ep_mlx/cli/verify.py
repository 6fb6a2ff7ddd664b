"""Whether the provider's results are those of ONNX Runtime's CPU provider, and if not, from which node on."""

import bisect
import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto
from rich.console import Console
from rich.table import Table

from .. import EP_NAME, default_device
from . import surgery
from .inputs import Feeds, make_feeds
from .sessions import CPU, Progress, Report, open_session, read_model

# Of an output's largest value.
SINGLE_TOLERANCE, COARSE_TOLERANCE = 2e-4, 1e-2
# A GPU has recorded a plan and tuned its kernels by then.
GPU_RUNS = 34
_MOST_NODES_REPRODUCED = 32


def difference(actual: Any, expected: Any) -> float:
    """Return the largest difference, relative to the largest finite value expected."""
    if not isinstance(expected, np.ndarray):
        if isinstance(expected, list) and len(actual) == len(expected):
            return max(map(difference, actual, expected), default=0.0)
        if isinstance(expected, dict) and actual.keys() == expected.keys():
            return difference(np.array([actual[key] for key in expected]), np.array(list(expected.values())))
        return 0.0 if actual == expected else math.inf
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(float), expected.astype(float)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    scale = np.abs(expected[finite]).max(initial=0)
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0) / (scale or 1))


class _Judge:
    def __init__(self, arguments: Namespace) -> None:
        self.model, self.folder = read_model(arguments.model), arguments.model.parent
        self.options = dict(arguments.option)
        self.feeds, self.other_feeds = (make_feeds(self.model, arguments, seed=seed) for seed in (0, 1))
        self.is_half = surgery.has_type(self.model, onnx.TensorProto.FLOAT16)
        self.is_quantised = any(
            "Quantize" in node.op_type or node.op_type in ("MatMulNBits", "QMoE") for node in self.model.graph.node
        )
        is_coarse = self.options.get("precision") == "fp16" or self.options.get("allow_tf32", "").lower() in (
            "1",
            "true",
        )
        self.tolerance = COARSE_TOLERANCE if self.is_half or self.is_quantised or is_coarse else SINGLE_TOLERANCE

    def differences(self, model: ModelProto, feeds: Feeds, other_feeds: Feeds | None = None) -> dict[str, list[float]]:
        """Return for each output the difference in the first run, and in a replay after runs on other values."""
        ours, theirs = (open_session(model, name, self.options, self.folder) for name in (EP_NAME, CPU))
        if model is self.model and all(part.ep_name != EP_NAME for part in ours.get_provider_graph_assignment_info()):
            raise ValueError("the provider takes none of its nodes. For the reasons, run: ort-mlx explain")
        expected = theirs.run(None, feeds)
        first = ours.run(None, feeds)
        for _ in range(GPU_RUNS if default_device() == "gpu" and self.options.get("device") != "cpu" else 1):
            ours.run(None, other_feeds or feeds)
        results = zip(ours.get_outputs(), first, ours.run(None, feeds), expected, strict=True)
        return {output.name: [difference(x, wanted) for x in actual] for output, *actual, wanted in results}

    def diverges(self, model: ModelProto, feeds: Feeds) -> bool:
        return max(map(max, self.differences(model, feeds).values())) > self.tolerance

    def prefix(self, count: int) -> ModelProto:
        """Return the first nodes, with all that they pass on to the rest as outputs."""
        nodes = self.model.graph.node
        wanted = surgery.names_read(nodes[count:]) | {value.name for value in self.model.graph.output}
        outputs = [name for node in nodes[:count] for name in node.output if name in wanted]
        return surgery.part_of(self.model, nodes[:count], self.feeds, outputs or nodes[count - 1].output[:1])

    def isolated(self, nodes: Sequence[NodeProto], end: int) -> tuple[ModelProto, Feeds]:
        """Return a model of `nodes`, which lie before `end`, and the right values for its inputs."""
        everything = self.model.graph.node[:end]
        read = surgery.names_read(nodes) - {name for node in nodes for name in node.output}
        feeds = {name: value for name, value in self.feeds.items() if name in read}
        if computed := [name for node in everything for name in node.output if name in read]:
            session = open_session(surgery.part_of(self.model, everything, self.feeds, computed), CPU, {}, self.folder)
            feeds |= dict(zip(computed, session.run(None, self.feeds), strict=True))
        return surgery.part_of(self.model, nodes, feeds, [name for name in nodes[-1].output if name]), feeds

    def agrees_when_widened(self) -> bool:
        feeds = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in self.feeds.items()}
        wide = surgery.widened(self.model, str(self.folder))
        return max(map(max, self.differences(wide, feeds).values())) <= SINGLE_TOLERANCE


def _locate(judge: _Judge, progress: Progress) -> tuple[NodeProto, tuple[ModelProto, Feeds] | None, int]:
    """Return the first node that diverges, the fewest nodes that do so from exact inputs, and where it ends."""
    nodes = judge.model.graph.node

    def is_wrong(count: int) -> bool:
        progress(f"running the first {count} of {len(nodes)} nodes")
        return judge.diverges(judge.prefix(count), judge.feeds)

    end = 1 + bisect.bisect_left(range(1, len(nodes)), True, key=is_wrong)
    family = surgery.ancestry(nodes[:end])
    for count in sorted({min(2**power, len(family)) for power in range(_MOST_NODES_REPRODUCED.bit_length())}):
        part = judge.isolated(family[-count:], end)
        if judge.diverges(*part):
            return nodes[end - 1], part, end
    return nodes[end - 1], None, end


def _save(model: ModelProto, feeds: Feeds, source: Path, folder: Path) -> list[str]:
    """Write under a name that is not taken."""
    folder.mkdir(parents=True, exist_ok=True)
    names = ([folder / f"{source.stem}-mismatch-{n}.{kind}" for kind in ("onnx", "npz")] for n in range(1, 2**31))
    model_path, feeds_path = next(paths for paths in names if not any(path.exists() for path in paths))
    onnx.load_external_data_for_model(model, str(source.parent))
    onnx.save(model, model_path)
    np.savez(feeds_path, **dict[str, Any](feeds))
    return [str(model_path), str(feeds_path)]


def run(arguments: Namespace, progress: Progress) -> Report:
    judge = _Judge(arguments)
    differences = judge.differences(judge.model, judge.feeds, judge.other_feeds)
    worst = max(map(max, differences.values()))
    report: Report = {
        "verdict": "match" if worst <= SINGLE_TOLERANCE else "rounding",
        "tolerance": judge.tolerance,
        # JSON has no infinity.
        "outputs": {
            name: {key: x if x < math.inf else None for key, x in zip(("first_run", "replay"), both, strict=True)}
            for name, both in differences.items()
        },
    }
    if worst > judge.tolerance:
        node, part, end = _locate(judge, progress)
        report["node"] = {"name": node.name or node.output[0], "operator": node.op_type}
        # Rounding that adds up over many nodes leaves each few of them right.
        is_rounding = not part and (judge.is_quantised or (judge.is_half and judge.agrees_when_widened()))
        if not is_rounding:
            model, feeds = part or (judge.prefix(end), judge.feeds)
            report |= {"verdict": "mismatch", "files": _save(model, feeds, arguments.model, arguments.save)}
            operators = {node.op_type for node in model.graph.node}
            report["draws_random_numbers"] = any(op.startswith(("Random", "Bernoulli", "Multinom")) for op in operators)
    return {"ok": report["verdict"] != "mismatch", **report}


def show(report: Report, console: Console) -> None:
    table = Table("Output", "First run", "Replay")
    worst_first = sorted(
        report["outputs"].items(), key=lambda row: [-(1e9 if x is None else x) for x in row[1].values()]
    )
    for name, both in worst_first[:8]:
        table.add_row(name, *("unequal" if x is None else f"{x:.1e}" for x in both.values()))
    console.print("The largest differences, over each output's largest value:", table)
    if report["verdict"] == "match":
        console.print("The results match ONNX Runtime's CPU provider.", style="green")
    elif report["verdict"] == "rounding":
        console.print("The results differ only by the rounding of reduced precision.", style="green")
    else:
        console.print(
            f"The results diverge at {report['node']['operator']} node {report['node']['name']!r}.", style="red"
        )
        if report["draws_random_numbers"]:
            console.print("It draws random numbers, which differ between providers.")
        console.print("To reproduce it, verify {} with --inputs {}".format(*report["files"]), soft_wrap=True)
