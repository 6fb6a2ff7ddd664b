"""Whole stock exports, each as one partition, against ONNX Runtime's CPU provider."""

import numpy as np
import onnx
import pytest

import models
from harness import RUNS, RUNS_UNTIL_TUNED, cpu_session, session

SHAPES = [(1, 128), (3, 37), (2, 5)]
QUICK = ["bert-tiny", "vit-tiny", "resnet18"]
FULL = [pytest.param(name, marks=pytest.mark.full) for name in ("minilm", "bert", "vit", "resnet50", "mobilenetv3")]


def results(ours, feeds, backend):
    """The first run's output, and that of the last tier."""
    outputs = [ours.run(None, feeds)[0] for _ in range(RUNS_UNTIL_TUNED if backend["device"] == "gpu" else 2)]
    return [outputs[0], outputs[min(RUNS, len(outputs)) - 1], outputs[-1]]


def assert_matches_in_fp32(path, name, backend):
    ours, theirs = session(path, backend, optimise=True), cpu_session(path, optimise=True)
    for batch, length in SHAPES:
        feeds = models.feeds(name, batch, length)
        feeds = {
            x.name: feeds[x.name].astype(np.int32) if "int32" in x.type else feeds[x.name] for x in ours.get_inputs()
        }
        expected = theirs.run(None, feeds)[0]
        for actual in results(ours, feeds, backend):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4 * np.abs(expected).max())


@pytest.mark.parametrize("exporter", models.EXPORTERS)
@pytest.mark.parametrize("name", QUICK + FULL)
def test_fp32(name, exporter, tuned):
    assert_matches_in_fp32(models.exported(name, "fp32", exporter), name, tuned)


@pytest.mark.parametrize("name", QUICK[:2])
def test_fp32_on_every_back_end(name, backend):
    assert_matches_in_fp32(models.exported(name), name, backend)


@pytest.mark.full
@pytest.mark.parametrize("name", ["detr", "wav2vec2", "convnext", "dinov2", "t5", "whisper", "unet"])
def test_other_architectures(name, tuned):
    assert_matches_in_fp32(models.exported(name), name, tuned)


@pytest.mark.parametrize("name", ["bert-tiny", pytest.param("bert", marks=pytest.mark.full)])
def test_after_the_transformer_optimiser(name, tuned):
    path = models.optimised(name)
    assert "com.microsoft" in {node.domain for node in onnx.load(path).graph.node}
    assert_matches_in_fp32(path, name, tuned)


def test_pretrained_minilm(tuned):
    assert_matches_in_fp32(models.pretrained_minilm(), "minilm", tuned)


def test_int8_minilm_is_as_close_as_onnx_runtime_is_to_itself(tuned):
    path = models.pretrained_minilm("_quantized")
    ours, plain, fused = session(path, tuned, optimise=True), cpu_session(path), cpu_session(path, optimise=True)
    errors = []
    for batch, length in SHAPES:
        feeds = models.feeds("minilm", batch, length)
        expected = plain.run(None, feeds)[0]
        outputs = (results(ours, feeds, tuned)[-1], fused.run(None, feeds)[0])
        errors.append([np.linalg.norm(output - expected) for output in outputs])
    our_error, their_error = np.linalg.norm(errors, axis=0)
    assert our_error <= 2 * their_error


@pytest.mark.parametrize("exporter", models.EXPORTERS)
@pytest.mark.parametrize("name", QUICK + FULL)
def test_fp16_is_within_twice_the_error_of_torch(name, exporter, tuned):
    import torch

    ours = session(models.exported(name, "fp16", exporter), tuned, optimise=True)
    exact = cpu_session(models.exported(name), optimise=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rival = models.torch_model(name, "fp16").to(device)
    for batch, length in SHAPES[:2]:
        feeds = models.feeds(name, batch, length, "fp16")
        expected = exact.run(None, models.feeds(name, batch, length))[0]
        with torch.no_grad():
            theirs = rival(*(torch.from_numpy(value).to(device) for value in feeds.values())).cpu().numpy()
        for actual in results(ours, feeds, tuned):
            assert np.linalg.norm(actual - expected) <= 2 * np.linalg.norm(theirs - expected)
