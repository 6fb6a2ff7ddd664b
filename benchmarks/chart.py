"""Draw the figures that compare.py saved: chart.py FIGURES.json CHART.svg."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PEERS = {
    "mlx": ("This provider", "#d9480f"),
    "ort-tuned": ("ONNX Runtime, tuned", "#495057"),
    "ort": ("ONNX Runtime", "#adb5bd"),
}


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    figure = Figure((7, 0.7 * len(results)), layout="constrained")
    axes = figure.subplots()
    for place, (peer, (label, colour)) in enumerate(PEERS.items()):
        times = {row: case[peer]["steady ms"] for row, case in enumerate(results.values()) if peer in case}
        bars = axes.barh(
            [row + (place - 1) * 0.27 for row in times], list(times.values()), 0.27, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.set_xlabel("ms from host input to host output")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(sys.argv[2])


if __name__ == "__main__":
    main()
