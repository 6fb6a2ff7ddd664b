"""The options that change how a model runs, and the timeline that shows it."""

import json

import numpy as np
import onnxruntime as ort
import pytest

import models
from harness import RUNS, RUNS_UNTIL_TUNED, Graph, Random, cpu_session, f16, i64, session, weight
from onnxruntime_ep_mlx import EP_NAME


def events(path, category):
    return [event for event in json.loads(path.read_bytes()) if event.get("cat") == category]


def layer():
    g = Graph()
    return g, g.model(g.Relu(g.MatMul(Random((64, 256), f16), weight((256, 128), f16))))


def test_the_timeline_names_nodes_and_is_complete_after_every_run(tuned, tmp_path, monkeypatch):
    path = tmp_path / "trace é.json"
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TRACE", str(path))
    g, model = layer()
    model.graph.node[0].name = name = 'a "node"\n\\ \x01 名'
    ours = session(model, tuned)
    for run in range(RUNS):
        ours.run(None, g.feeds())
        assert (len(events(path, "run")), len(events(path, "cache"))) == (run + 1, run)
    step = next(event for event in events(path, "step") if event["name"] == name)
    assert step["args"] == {"operation": "Product", "nodes": [name, "Relu_1"]}
    assert len(events(path, "copy")) == 2 * RUNS * (tuned["device"] == "gpu")
    with pytest.raises(Exception, match="cannot be written"):
        session(model, tuned | {"trace": str(tmp_path / "absent/trace")})


@pytest.mark.parametrize(
    ("variable", "shown"), [("VERBOSE", "plans [1 Negative]"), ("CLAIM_DEBUG", "declines Cast node")]
)
def test_variables_that_log(variable, shown, monkeypatch, capfd):
    g = Graph()
    model = g.model(g.Cast(g.Neg(Random((2,))), to=8)).SerializeToString()
    for value in ("0", "1"):
        monkeypatch.setenv(f"ONNXRUNTIME_EP_MLX_{variable}", value)
        ort.InferenceSession(model, providers=[EP_NAME]).run(None, g.feeds())
        assert (shown in capfd.readouterr().err) == (value == "1")


@pytest.mark.parametrize("key", ["enable_compile", "cache_limit_bytes"])
def test_the_keys_of_the_rust_provider_are_read(key):
    options = ort.SessionOptions()
    options.add_session_config_entry(f"ep.mlx.{key}", "many")
    with pytest.raises(Exception, match=f"option '{key}' is 'many'"):
        ort.InferenceSession(layer()[1].SerializeToString(), options, providers=[EP_NAME])


def test_without_compiling_nothing_is_recorded(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_NO_COMPILE", "1")
    g, model = layer()
    ours = session(model, tuned | {"trace": str(tmp_path / "t")})
    for _ in range(RUNS):
        ours.run(None, g.feeds())
    assert [event["name"] for event in events(tmp_path / "t", "plan")] == ["plan"]


def test_warming_up_leaves_nothing_to_plan(tuned, tmp_path):
    g, model = layer()
    ours = session(model, tuned | {"trace": str(tmp_path / "t"), "warm_up": "v0=2x256;v0=64x256"})
    ours.run(None, g.feeds())
    [run] = events(tmp_path / "t", "run")
    assert max(event["ts"] for event in events(tmp_path / "t", "plan")) < run["ts"]
    for shapes, message in [("x=1", r"names 'x'.*\[v0\]"), ("v0=2x3", "MatMul_0"), ("v0", "lists such as")]:
        with pytest.raises(Exception, match=message):
            session(model, tuned | {"warm_up": shapes})


def test_deterministic_runs_give_equal_bits(backend):
    g = Graph()
    sums = g.MatMul(Random((300, 2048)), weight((2048, 64)))
    model = g.model(g.ScatterND(np.zeros((3, 64), "f"), Random((300, 1), i64, 0, 2), sums, reduction="add"))
    sessions, feeds = [session(model, backend | {"deterministic": "1"}) for _ in range(2)], g.feeds()
    runs = RUNS_UNTIL_TUNED if backend == {"device": "gpu", "backend": "tuned"} else 2
    results = {each.run(None, feeds)[0].tobytes() for each in sessions for _ in range(runs)}
    assert len(results) == 1


@pytest.mark.parametrize("name", ["bert-tiny", "vit-tiny", "resnet18"])
def test_half_precision_for_a_float32_model(name, tuned):
    path, feeds = models.exported(name), models.feeds(name, 3, 20)
    [actual], [expected] = (
        x.run(None, feeds) for x in (session(path, tuned | {"precision": "fp16"}), cpu_session(path))
    )
    assert actual.dtype == np.float32
    assert 2e-5 < np.abs(actual - expected).max() / np.abs(expected).max() < 5e-3


def test_the_tuning_cache_survives_damage(tuned, tmp_path):
    if tuned["device"] != "gpu":
        pytest.skip("only a GPU tunes")
    g, model = layer()
    feeds = g.feeds()
    expected = cpu_session(model).run(None, feeds)[0]

    def tune(folder):
        ours = session(model, tuned | {"tuning_cache": str(folder), "warm_up": "v0=64x256"})
        np.testing.assert_allclose(ours.run(None, feeds)[0], expected, atol=0.1)

    tune(tmp_path)
    [file] = tmp_path.iterdir()
    for damage in (b"", b"\xff\xfe", b"99999"):
        file.write_bytes(damage)
        tune(tmp_path)
        assert int(file.read_text()) < 99
    tune(file / "not a folder")


def test_a_relative_trace_stays_in_its_folder(tuned, tmp_path, monkeypatch):
    g, model = layer()
    monkeypatch.chdir(tmp_path)
    ours = session(model, tuned | {"trace": "trace.json"})
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    ours.run(None, g.feeds())
    assert events(tmp_path / "trace.json", "run")
