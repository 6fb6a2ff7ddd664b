import subprocess
import sys
from pathlib import Path

import pytest

from random_graphs import compare


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_graphs_match(first, backend):
    for seed in range(first, first + (5 if backend == {"device": "gpu", "backend": "plain"} else 50)):
        compare(seed, [backend])


def test_spoiled_models_do_not_crash():
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("mutations.py"), "0", "1500"], capture_output=True, text=True
    )
    last = result.stdout.splitlines()[-1]
    assert result.returncode == 0, f"seed {last}: {result.stderr[-2000:]}"
    assert int(last.split()[1]) > 750
