"""Write the tables of operators and options in the docs from the installed provider's own lists."""

import ctypes
import itertools
import re
from pathlib import Path

import onnxruntime_ep_mlx

DOCS = Path(__file__).parents[1] / "docs"


def listing(name: str, separator: str) -> list[list[str]]:
    function = getattr(ctypes.CDLL(onnxruntime_ep_mlx.library_path()), f"ortmlx_list_{name}")
    function.restype = ctypes.c_char_p
    return [line.split(separator) for line in function().decode().splitlines()]


def operator_rows() -> list[list[str]]:
    first_versions: dict[tuple[str, str, str], int] = {}
    for domain, name, first, _, place in listing("operators", ","):
        key = (domain or "ai.onnx", place, name)
        first_versions[key] = min(int(first), first_versions.get(key, int(first)))
    return [
        [*group, ", ".join(key[2] + f" ({first}+)" * (first > 1) for key, first in entries)]
        for group, entries in itertools.groupby(sorted(first_versions.items()), lambda entry: entry[0][:2])
    ]


def option_rows() -> list[list[str]]:
    def code(*texts: str) -> str:
        return ", ".join(f"`{text}`" for text in texts if text)

    return [
        [code(key), code(value), meaning, code(*others)] for key, value, meaning, *others in listing("options", "\t")
    ]


def updated_pages() -> dict[Path, str]:
    pages = {}
    for name, heading, rows in [
        ("operators.md", "| Domain | Runs on | Operators |", operator_rows()),
        ("options.md", "| Option | Default | Meaning | Also set by |", option_rows()),
    ]:
        before, after = re.split(re.escape(heading) + r"\n(?:\|.*\n)*", (DOCS / name).read_text())
        lines = [heading, "|---" * len(rows[0]) + "|", *(f"| {' | '.join(row)} |" for row in rows)]
        pages[DOCS / name] = before + "".join(f"{line}\n" for line in lines) + after
    return pages


if __name__ == "__main__":
    for path, text in updated_pages().items():
        path.write_text(text)
