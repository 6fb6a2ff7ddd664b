"""Many threads and sessions at once, forks, and exits."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import Graph, Random, f32, session, weight


def model():
    g = Graph()
    x = g.value(Random((1, 16)))
    y = g.Softmax(g.Add(g.MatMul(x, weight((16, 16))), x))
    return g.model(y, g.Compress(y, g.Greater(g.ReduceMax(x, [1], keepdims=0), 1.5), axis=0))


@pytest.mark.parametrize("runs", [1600, pytest.param(100_000, marks=pytest.mark.full)])
def test_threads_give_the_results_of_one(runs, tuned):
    """Sixteen share a session, while eight more make, run and destroy sessions of their own."""
    options = tuned | {"deterministic": "1", "cache_limit_bytes": "100000"}
    inputs = [np.random.default_rng(seed).standard_normal((1 + seed % 9, 16), f32) for seed in range(64)]
    shared = session(model(), options)
    expected = [[y.tobytes() for y in session(model(), options).run(None, {"v0": x})] for x in inputs]

    def work(thread):
        ours = shared
        for number, case in enumerate(np.random.default_rng(thread).integers(0, 64, runs // 16)):
            if thread >= 16 and number % 50 == 0:
                ours = session(model(), options)
            assert [y.tobytes() for y in ours.run(None, {"v0": inputs[case]})] == expected[case]

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(work, range(24)))


PRELUDE = """
import os, sys, threading, time, numpy as np, onnxruntime as ort, onnxruntime_ep_mlx as ep
ep.register_execution_provider_library()
ort.set_default_logger_severity(4)
def load():
    return ort.InferenceSession(sys.argv[1], providers=[(ep.EP_NAME, BACKEND)], enable_fallback=0)
def run(session, rows=1):
    return session.run(None, {"v0": np.ones((rows, 16), "f")})[0]
"""

SCRIPTS = {
    "fork before the first session": """
        if os.fork() == 0:
            print(run(load()).shape == (1, 16), flush=True)
            os._exit(0)
        os.wait()""",
    "fork after it": """
        session = load()
        run(session)
        if os.fork() == 0:
            try: run(session, 2)
            except Exception as error: print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()""",
    # ONNX Runtime's own binding aborts if a run returns to a Python that is exiting, so these never end.
    "exit while daemon threads plan and run": """
        import onnx.parser
        model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["" : 21]>
        g (float[] x, bool c) => (float[] y) {
          y = Loop("", c, x) <body = b (int64 i, bool d, float[] v) => (bool e, float[] w) {
            e = Identity(d) s = Sin(v) w = Concat <axis = 0> (s, x) }> }''')
        onnx.save(model, sys.argv[1])
        feeds = {"x": np.ones(1, "f"), "c": np.array(True)}
        for _ in range(3):
            threading.Thread(target=load().run, args=(None, feeds), daemon=True).start()
        time.sleep(0.2)
        print(threading.active_count() == 4)""",
    "unregister, and register again": """
        run(load())
        ort.unregister_execution_provider_library(ep.EP_NAME)
        ep.register_execution_provider_library()
        print(run(load()).shape == (1, 16))
        ort.unregister_execution_provider_library(ep.EP_NAME)""",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_process(script, tuned, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model().SerializeToString())
    code = PRELUDE.replace("BACKEND", repr(tuned)) + textwrap.dedent(script)
    command = [sys.executable, "-W", "ignore", "-c", code, os.fspath(tmp_path / "model.onnx")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")
