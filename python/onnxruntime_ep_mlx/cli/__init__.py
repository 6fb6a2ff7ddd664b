"""The ort-mlx command: what ran where, is it right, and how fast is it."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from rich.console import Console

FAILED, UNUSABLE = 1, 2


def _assignment(text: str, split: Callable[[str, str], tuple[str, str, str]] = str.rpartition) -> tuple[str, str]:
    name, equals, value = split(text, "=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _option(text: str) -> tuple[str, str]:
    return _assignment(text, str.partition)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 on")
    return int(text)


def _shape(text: str) -> tuple[str, list[int]]:
    name, value = _assignment(text)
    sizes = value.split("x") if value else []
    if not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"{value!r} is not a shape such as 1x128")
    return name, [int(size) for size in sizes]


def _sweep(text: str) -> tuple[str, list[int]]:
    name, value = _assignment(text)
    return name, [_positive(size) for size in value.split(",")]


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--json", action="store_true", help="print the report as JSON")
    model = argparse.ArgumentParser(add_help=False, parents=[common])
    model.add_argument("model", type=Path)
    model.add_argument("--shape", type=_shape, action="append", default=[], metavar="INPUT=1x128")
    model.add_argument("--inputs", type=Path, metavar="FILE.npz", help="values for some or all inputs")
    model.add_argument(
        "--option", type=_option, action="append", default=[], metavar="KEY=VALUE", help="a provider option"
    )

    parser = argparse.ArgumentParser(prog="ort-mlx", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    explain = commands.add_parser("explain", parents=[model], help="show partitions, fusions and declined nodes")
    explain.add_argument("--strict", action="store_true", help="fail if any node is declined")
    verify = commands.add_parser("verify", parents=[model], help="compare with ONNX Runtime's CPU provider")
    verify.add_argument("--save", type=Path, default=Path(), metavar="FOLDER", help="where a reproduction goes")
    bench = commands.add_parser("bench", parents=[model], help="time the model beside the other providers")
    bench.add_argument("--sweep", type=_sweep, metavar="DIMENSION=16,64", help="sizes for a named dimension")
    bench.add_argument("--threads", type=_positive, nargs="+", default=[1], help="how many callers run at once")
    bench.add_argument("--seconds", type=float, default=2.0, help="for each measurement")
    bench.add_argument("--plot", type=Path, metavar="FILE.png")
    commands.add_parser("doctor", parents=[common], help="check the installation")
    return parser


def main(words: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, FAILED if it found a problem, or UNUSABLE if it could not do its work."""
    arguments = _parser().parse_args(words)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    try:
        command = import_module(f".{arguments.command}", __name__)
        with errors.status(f"{arguments.command}...") as status:
            report = command.run(arguments, status.update)
    # ONNX Runtime's errors share no base but this one.
    except Exception as error:
        subject = f"{arguments.model}: " if "model" in arguments else ""
        advice = ". Run: ort-mlx doctor" if isinstance(error, ImportError) else ""
        errors.print(f"ort-mlx: {subject}{' '.join(str(error).split())}{advice}")
        return UNUSABLE
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        command.show(report, Console(markup=False, emoji=False, highlight=False))
    return 0 if report["ok"] else FAILED
