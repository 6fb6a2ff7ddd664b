"""The examples, run as their users would."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import models
import onnxruntime_ep_mlx
from harness import HAS_GPU, cpu_session

ROOT = Path(__file__).parents[1]


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, timeout=600, **options)


def test_ranking():
    assert "Fusing kernels" in output_of(sys.executable, ROOT / "examples/rank_sentences.py").splitlines()[1]


def test_sentence_transformers():
    provider, *rows = output_of(models.with_optimum(), ROOT / "examples/with_sentence_transformers.py").splitlines()
    itself, alike, unlike = (float(row.split()[0]) for row in rows)
    assert provider == "Provider: MLXExecutionProvider"
    assert itself == 1 > alike > unlike + 0.3


def test_cpp(tmp_path):
    headers = tmp_path / "headers"
    output_of(sys.executable, ROOT / "tools/fetch_headers.py", headers)
    library = next(Path(onnxruntime.__file__).with_name("capi").glob("libonnxruntime.*"))
    # The wheel lacks the name that programs load the library by.
    for name in (library.name, "libonnxruntime.so.1", "libonnxruntime.1.dylib"):
        (tmp_path / name).symlink_to(library)
    found = [f"-DCMAKE_PREFIX_PATH={headers}", f"-DORT_LIBRARY={tmp_path / library.name}"]
    cmake = [sys.executable, "-m", "cmake"]
    output_of(*cmake, "-S", ROOT / "examples/cpp", "-B", tmp_path / "build", *found)
    output_of(*cmake, "--build", tmp_path / "build")
    model = models.pretrained_minilm()
    first = output_of(tmp_path / "build/run_model", onnxruntime_ep_mlx.library_path(), model).split()[2]
    expected = cpu_session(model).run(None, dict.fromkeys(models.TEXT_INPUTS, np.zeros((1, 128), np.int64)))[0]
    assert float(first) == pytest.approx(expected.flat[0], abs=1e-3)


def test_ray(tmp_path):
    import pyarrow.parquet

    lines = [f"{subject} number {n}." for n in range(50) for subject in ("A sleeping cat", "Quarterly earnings")]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    arguments = [tmp_path / "lines.txt", tmp_path / "out", "--actors", "1" if HAS_GPU else "2"]
    private = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    output_of(sys.executable, ROOT / "examples/embed_with_ray.py", *arguments, env=private)
    rows = {row["text"]: np.array(row["embedding"]) for row in pyarrow.parquet.read_table(tmp_path / "out").to_pylist()}
    assert sorted(rows) == sorted(lines)
    assert rows[lines[0]] @ rows[lines[2]] > 0.8 > 0.5 > rows[lines[0]] @ rows[lines[1]]
