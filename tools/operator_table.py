"""Write the table at the end of docs/operators.md from the installed provider's declarations."""

import ctypes
import itertools
from pathlib import Path

import onnxruntime_ep_mlx

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
HEADING = "| Domain | Runs on | Operators |\n"


def updated_page() -> str:
    list_operators = ctypes.CDLL(onnxruntime_ep_mlx.library_path()).ortmlx_list_operators
    list_operators.restype = ctypes.c_char_p
    first_versions: dict[tuple[str, str, str], int] = {}
    for domain, name, first, _, place in (line.split(",") for line in list_operators().decode().splitlines()):
        key = (domain or "ai.onnx", place, name)
        first_versions[key] = min(int(first), first_versions.get(key, int(first)))
    rows = []
    for (domain, place), entries in itertools.groupby(sorted(first_versions.items()), lambda entry: entry[0][:2]):
        names = ", ".join(key[2] + f" ({first}+)" * (first > 1) for key, first in entries)
        rows.append(f"| {domain} | {place} | {names} |\n")
    return PAGE.read_text().split(HEADING)[0] + HEADING + "|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
