"""The ort-mlx command."""

import json
from argparse import Namespace

import numpy as np
import onnx
import onnx.parser
import pytest

import llama
import models
from harness import Graph, Random, f16, f32, weight
from onnxruntime_ep_mlx import EP_NAME, _installation
from onnxruntime_ep_mlx.cli import doctor, main, verify
from onnxruntime_ep_mlx.cli.inputs import make_feeds


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        """Returns the exit code and the report, and keeps what is printed without --json."""
        words = list(map(str, words))
        code = main([*words, "--json"])
        report = json.loads(capsys.readouterr().out)
        if words[0] != "bench":
            assert main(words) == code
            run.text = capsys.readouterr().out
        return code, report

    return run


def saved(g, output, path, shape=(2, 8), **options):
    model = g.model(output)
    model.graph.input[0].CopyFrom(
        onnx.helper.make_tensor_value_info("v0", model.graph.input[0].type.tensor_type.elem_type, shape)
    )
    onnx.save(model, path, **options)
    return path


def chain(g, dtype=f32, layers=8):
    x = g.value(Random((2, 8), dtype))
    for _ in range(layers):
        x = g.Tanh(g.Add(g.MatMul(x, weight((8, 8), dtype)), x))
    return x


def test_explain_shows_fusions(command):
    code, report = command("explain", models.exported("bert-tiny"), "--shape", "input_ids=2x7", "--strict")
    assert (code, len(report["partitions"]), report["inputs"]["attention_mask"]) == (0, 1, [2, 7])
    assert any(f["operation"] == "Attention" and f["count"] == 2 and "Softmax" in f["of"] for f in report["fusions"])


def test_explain_groups_declined_nodes_and_keeps_names_as_text(command, tmp_path):
    g = Graph()
    y = g.NonZero(g.Cast(g.Cast(g.Neg(Random((2, 8))), to=8), to=1))
    g.nodes[1].name = name = '[red]"é\\ :smile:'
    code, report = command("explain", saved(g, y, tmp_path / "модель 1.onnx"), "--strict")
    [group] = report["declined"]
    assert (code, [node["name"] for node in group["nodes"]]) == (1, [name, "Cast_2"])
    assert "string" in group["reason"]
    assert group["remedy"] in command.text
    assert repr(name) in command.text
    assert [part["host_steps"] for part in report["partitions"]] == [[], ["NonZero node 'NonZero_3'"]]


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (lambda: models.exported("bert-tiny"), "match"),
        (lambda: models.exported("bert-tiny", "fp16"), "rounding"),
        (lambda: llama.written("tiny", "fp32", "cpu"), "match"),
    ],
)
def test_verify_passes(model, verdict, command):
    code, report = command("verify", model())
    assert (code, report["verdict"]) == (0, verdict)


@pytest.mark.parametrize("dtype", [f32, f16])
def test_verify_names_a_planted_fault(dtype, command, tmp_path, monkeypatch):
    def with_a_fault(model, provider, *rest):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        for node in model.graph.node:
            if provider == EP_NAME and node.name == "Add_13":
                node.op_type = "Sub"
        return open_session(model, provider, *rest)

    open_session = verify.open_session
    monkeypatch.setattr(verify, "open_session", with_a_fault)
    g = Graph()
    path = saved(g, chain(g, dtype), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    code, report = command("verify", path, "--save", "found")
    assert (code, report["verdict"], report["node"]["name"]) == (1, "mismatch", "Add_13")
    model, inputs = report["files"]
    assert [node.name for node in onnx.load(model).graph.node] == ["Add_13"]
    assert command("verify", model, "--inputs", inputs)[0] == 1


def test_verify_knows_rounding_that_adds_up(command, tmp_path):
    g = Graph()
    x = g.value(Random((2, 8), f16))
    y = x
    for _ in range(200):
        y = g.Add(y, np.array(0.0004, f16))
    code, report = command("verify", saved(g, g.Sub(y, np.array(0, f16)), tmp_path / "m.onnx"))
    assert max(report["outputs"]["Sub_200_0"].values()) > report["tolerance"]
    assert (code, report["verdict"]) == (0, "rounding")


def test_bench(command, tmp_path):
    g = Graph()
    path = saved(g, chain(g), tmp_path / "m.onnx", shape=("rows", 8))
    code, report = command(
        "bench", path, "--sweep", "rows=1,9", "--threads", 1, 2, "--seconds", 0.02, "--plot", "p.png"
    )
    ours = [row for row in report["rows"] if row["provider"] == EP_NAME]
    assert (code, [(row["size"], row["threads"]) for row in ours]) == (0, [(1, 1), (1, 2), (9, 1), (9, 2)])
    assert all(0 < row["p50_ms"] <= row["p99_ms"] and 0 <= row["copy_percent"] < 100 for row in ours)
    assert len(report["rows"]) >= 2 * len(ours)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_doctor(command, monkeypatch):
    code, report = command("doctor")
    assert (code, report["checks"][-1]["name"]) == (0, "GPU")
    monkeypatch.setattr(_installation, "_installed", {}.get)
    monkeypatch.setattr(doctor, "load_mlx", _installation.load_mlx.__wrapped__)
    assert command("doctor")[0] == 1
    assert "Run: pip install" in command.text


@pytest.mark.parametrize(
    ("spoil", "words", "cause"),
    [
        (lambda path: path.unlink(), [], "No such file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), [], "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), [], "truncated"),
        (lambda path: path.write_bytes(b""), [], "empty"),
        (lambda path: path.with_name("weights").unlink(), [], "weights is missing"),
        (lambda path: path.with_name("weights").write_bytes(b"0"), [], "weights is truncated"),
        (id, ["--shape", "x=1"], "no input 'x', only v0"),
        (id, ["--inputs", "absent.npz"], "absent.npz"),
        (id, ["--option", "device=tpu"], "valid values"),
    ],
)
@pytest.mark.parametrize("name", ["explain", "verify"])
def test_one_line_names_the_file_and_the_cause(name, spoil, words, cause, tmp_path, capsys):
    g = Graph()
    path = saved(
        g, chain(g), tmp_path / "my modèl.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    spoil(path)
    assert main([name, str(path), *words]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(path) in line
    assert cause in line


def test_the_inputs_of_a_decoder_with_an_encoder_fit_each_other():
    graph = onnx.parser.parse_graph("""g (
      int64[batch, encoder_length] encoder_attention_mask, float[batch, encoder_length, 8] encoder_hidden_states,
      float[batch, 2, past_length, 4] past_decoder_key, float[batch, 2, encoder_out, 4] past_encoder_key) => () {}""")
    feeds = make_feeds(onnx.helper.make_model(graph), Namespace(inputs=None, shape=[]))
    assert [x.shape for x in feeds.values()] == [(1, 32), (1, 32, 8), (1, 2, 0, 4), (1, 2, 32, 4)]
    assert feeds["encoder_hidden_states"].any()


def test_a_value_with_an_equals_sign(command, tmp_path):
    g = Graph()
    assert command("verify", saved(g, chain(g), tmp_path / "m.onnx"), "--option", "warm_up=v0=2x8")[0] == 0


def test_a_model_that_the_provider_declines_is_not_verified(tmp_path, capsys):
    g = Graph()
    assert main(["verify", str(saved(g, g.Cast(Random((2, 8)), to=8), tmp_path / "m.onnx"))]) == 2
    assert "takes none" in capsys.readouterr().err


def test_a_failed_benchmark_leaves_the_old_plot(tmp_path):
    (plot := tmp_path / "p.png").write_text("old")
    assert (main(["bench", str(tmp_path / "none.onnx"), "--plot", str(plot)]), plot.read_text()) == (2, "old")


def test_a_sweep_keeps_the_other_sizes(tmp_path):
    g = Graph()
    model = onnx.load(saved(g, g.Neg(Random((2, 8))), tmp_path / "m.onnx", shape=("rows", None)))
    assert make_feeds(model, Namespace(inputs=None, shape=[("v0", [1, 7])]), {"rows": 4})["v0"].shape == (4, 7)
