"""Whole decoders: one plan for all steps, and caches wherever and however the caller holds them."""

import itertools
import json
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

import exports
import llama
import models
import onnxruntime_ep_mlx
from chat import Conversation, built
from harness import HAS_GPU, cpu_session, planned, session

TINY = llama.SIZES["tiny"]
full = pytest.mark.full
with_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def tokens(count, batch=1, seed=0):
    return np.random.default_rng([seed, count]).integers(0, TINY.vocabulary, (batch, count))


def assert_alike(actual, expected, precision="fp32"):
    tolerance = {"fp32": 2e-4, "fp16": 1e-2, "int4": 2e-2}[precision]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def growing(runner, pieces):
    return exports.growing(runner, pieces, TINY.head_size)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int4"])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_growing_past(precision, batch, backend):
    path = llama.written("tiny", precision, backend["device"])
    steps = 5 if backend["backend"] == "plain" else 40
    pieces = [tokens(19, batch), *(tokens(1, batch, seed) for seed in range(steps))]
    for actual, expected in zip(
        growing(session(path, backend), pieces), growing(cpu_session(path), pieces), strict=True
    ):
        assert_alike(actual, expected, precision)


def test_all_steps_share_one_plan(tuned, tmp_path):
    ours = session(llama.written("tiny", "fp32", "cpu"), tuned | {"trace": str(tmp_path / "trace")})
    list(growing(ours, [tokens(1, seed=seed) for seed in range(20)]))
    events = [event for event in json.loads((tmp_path / "trace").read_text()) if event.get("cat") == "plan"]
    assert sum("2 CachedAttention" in event["args"].get("operations", []) for event in events) == 1
    assert sum(event["name"] == "record" for event in events) == (tuned["device"] == "gpu")


@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_a_token_takes_five_steps_in_a_layer(precision, tuned, tmp_path):
    ours = session(llama.written("tiny", precision, "gpu"), tuned | {"trace": str(tmp_path / "trace")})
    list(growing(ours, [tokens(1)]))
    assert {"2 CachedAttention", "4 Product", "5 Projection"} <= set(planned(tmp_path / "trace")[-1])


@pytest.fixture(params=["host", pytest.param("gpu", marks=with_gpu)])
def converse(request, tuned):
    """Starts a conversation whose cache is in this memory, and gives the reference for it."""
    path = llama.written("tiny", "fp32", "cpu")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    onnxruntime_ep_mlx.append_to_session_options(options, tuned | {"memory": request.param})
    ours, theirs = ort.InferenceSession(path, options, enable_fallback=0), cpu_session(path)
    return lambda capacity: (
        Conversation(ours, request.param, capacity, TINY.head_size),
        Conversation(theirs, "cpu", capacity, TINY.head_size),
    )


def feed_both(pair, piece):
    assert_alike(*(each.feed(piece) for each in pair))


def test_interleaved_conversations_that_rewind(converse):
    pairs = converse(64), converse(300)
    for seed, pair in enumerate(pairs):
        feed_both(pair, tokens(9 + 250 * seed))
    for step, pair in zip(range(70), itertools.cycle(pairs)):
        feed_both(pair, tokens(3 if step % 17 == 0 else 1, seed=step))
        for each in pair:
            each.length -= 5 * (step % 11 == 10)


def test_a_cache_that_the_caller_rewrites(converse):
    pair = converse(16)
    for step in range(8):
        feed_both(pair, tokens(1, seed=step))
        for value in (value for each in pair for value in each.cache):
            value.update_inplace(np.ascontiguousarray(value.numpy()[:, ::-1]))


def test_a_full_cache_is_an_error_that_leaves_it_intact(converse):
    pair = converse(8)
    feed_both(pair, tokens(6))
    before = [value.numpy().copy() for value in pair[0].cache]
    with pytest.raises(Exception, match="total length of 9 and a cache whose capacity is 8"):
        pair[0].feed(tokens(3))
    np.testing.assert_array_equal([value.numpy() for value in pair[0].cache], before)
    feed_both(pair, tokens(2))


@full
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int4"])
def test_smollm2(precision, tuned):
    path = built(models.CACHE, precision, "gpu" if precision == "fp16" else "cpu") / "model.onnx"
    pair = [Conversation(runner, "cpu", 128, 64) for runner in (session(path, tuned, optimise=True), cpu_session(path))]
    prompt = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
    if precision == "fp32":
        actual, expected = (list(itertools.islice(each.continue_from(prompt), 64)) for each in pair)
        assert actual == expected
        return
    exact = Conversation(cpu_session(built(models.CACHE, "fp32", "cpu") / "model.onnx"), "cpu", 128, 64)
    errors, piece = [], np.array([prompt])
    for _ in range(32):
        wanted = exact.feed(piece)
        errors.append([np.linalg.norm(each.feed(piece) - wanted) for each in pair])
        piece = wanted.argmax(1)[None]
    our_error, their_error = np.linalg.norm(errors, axis=0)
    assert our_error <= 2 * their_error


@full
@pytest.mark.parametrize("name", exports.MODELS)
def test_exports_from_optimum(name, tuned, tmp_path):
    path = models.exported_by_optimum(name) / "model.onnx"
    chosen = []
    for runner in (session(path, tuned | {"trace": str(tmp_path / "trace")}, optimise=True), cpu_session(path)):
        pieces = [np.array([[464, 3139, 286, 4881, 318], [32, 890, 640, 2084, 287]])]
        for logits in itertools.islice(exports.growing(runner, pieces), 64):
            pieces.append(logits.argmax(1)[:, None])
        chosen.append(np.concatenate(pieces, 1))
    np.testing.assert_array_equal(*chosen)
    assert sum("Product" in " ".join(operations) for operations in planned(tmp_path / "trace")) == 2


GENAI = """
import sys, onnxruntime_genai as og, onnxruntime_ep_mlx as ep
og.register_execution_provider_library(ep.EP_NAME, ep.library_path())
config = og.Config(sys.argv[1])
config.clear_providers()
if sys.argv[2:]:
    config.append_provider(ep.EP_NAME)
    config.set_provider_option(ep.EP_NAME, "trace", sys.argv[2])
model = og.Model(config)
parameters = og.GeneratorParams(model)
parameters.set_search_options(max_length=128, do_sample=False)
generator = og.Generator(model, parameters)
generator.append_tokens(og.Tokenizer(model).encode("The three primary colours are"))
for step in range(24):
    generator.generate_next_token()
    if step == 12:
        generator.rewind_to(8)
        generator.append_tokens([284])
print(generator.get_sequence(0))
"""


@full
def test_onnxruntime_genai(tmp_path):
    command = [sys.executable, "-c", GENAI, built(models.CACHE, "fp32", "cpu")]
    assert subprocess.check_output([*command, tmp_path / "trace"]) == subprocess.check_output(command)
    assert "30 CachedAttention" in (tmp_path / "trace").read_text()


@full
def test_the_chat_example():
    command = [sys.executable, sys.modules["chat"].__file__, "--models", models.CACHE, "--most", "30"]
    answers = subprocess.check_output(command, input="What is the capital of France?\nAnd of Italy?\n", text=True)
    assert "Paris" in answers
    assert answers.count("tokens per second") == 2
