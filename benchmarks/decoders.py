"""Time Llama-shaped decoders with random weights beside ONNX Runtime's own provider, with the cache bound."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import onnxruntime as ort

import onnxruntime_ep_mlx
import peers
from chat import Conversation
from llama import SIZES, Llama, for_genai, weight_megabytes, written
from memory import show_growth

PREFILL_CHUNK = 512


def our_session(path: Path, device: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = peers.cores()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    onnxruntime_ep_mlx.append_to_session_options(options, {"device": device, "memory": device.replace("cpu", "host")})
    return ort.InferenceSession(path, options, enable_fallback=0)


def median_milliseconds(step: Any, count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times[count // 2 :]))


def measure(session: ort.InferenceSession, llama: Llama, device: str, context: int) -> tuple[float, float, np.ndarray]:
    """Return the time for the prompt and for one token after it, and the first logits."""
    steps = 80 if device == "gpu" else 30
    conversation = Conversation(session, device, context + steps + 1, llama.head_size)
    prompt = np.random.default_rng(0).integers(0, llama.vocabulary, (1, context))

    def prefill() -> None:
        conversation.length = 0
        for start in range(0, context, PREFILL_CHUNK):
            conversation.feed(prompt[:, start : start + PREFILL_CHUNK])

    prefill_time = median_milliseconds(
        prefill, max(10, 9000 // context) if device == "gpu" else max(2, 1000 // context)
    )
    logits = conversation.feed(prompt[:, :1]).astype(np.float32)
    token_time = median_milliseconds(lambda: conversation.feed(prompt[:, :1]), steps)
    return prefill_time, token_time, logits


def replayed_milliseconds(path: Path, llama: Llama, context: int) -> float:
    """Return the time for a token in the CUDA provider's graph mode, which wants a mask of fixed size."""
    name, options = peers.their_provider("gpu")
    conversation = Conversation(
        peers.open_session(path, (name, options | {"enable_cuda_graph": "1"})), "gpu", context + 1, llama.head_size
    )
    arrays = {"input_ids": np.ones((1, 1), np.int64), "attention_mask": np.ones((1, context + 1), np.int64)}
    bound = {key: ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for key, array in arrays.items()}
    for key, value in bound.items():
        conversation.binding.bind_ortvalue_input(key, value)
    logits = ort.OrtValue.ortvalue_from_shape_and_type([1, 1, llama.vocabulary], conversation.logits.dtype, "cuda", 0)
    conversation.binding.bind_ortvalue_output("logits", logits)

    def step() -> None:
        for key, value in bound.items():
            value.update_inplace(arrays[key])
        conversation.session.run_with_iobinding(conversation.binding)
        logits.numpy()

    return median_milliseconds(step, 40)


def compare(path: Path, llama: Llama, device: str, contexts: list[int], with_graph: bool) -> Iterator[list[float]]:
    session = our_session(path, device)
    results = [measure(session, llama, device, context) for context in contexts]
    session = peers.open_session(path, peers.their_provider(device))
    for context, (*ours, actual) in zip(contexts, results, strict=True):
        *theirs, expected = measure(session, llama, device, context)
        row = [*np.transpose([ours, theirs]).flat, np.abs(actual - expected).max() / np.abs(expected).max()]
        yield [*row, replayed_milliseconds(path, llama, context)] if with_graph else row


def genai_milliseconds(path: Path, llama: Llama, device: str, contexts: list[int]) -> list[float]:
    """Return the time for a token through onnxruntime-genai, which keeps the cache on the host."""
    import onnxruntime_genai as og

    config = og.Config(str(for_genai(path, llama)))
    config.append_provider(onnxruntime_ep_mlx.EP_NAME)
    config.set_provider_option(onnxruntime_ep_mlx.EP_NAME, "device", device)
    model, steps, times = og.Model(config), 40, []
    for context in contexts:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(min_length=context + steps, max_length=context + steps + 1, do_sample=False)
        generator = og.Generator(model, parameters)
        for start in range(0, context, PREFILL_CHUNK):
            generator.append_tokens([1] * min(PREFILL_CHUNK, context - start))
        times.append(median_milliseconds(generator.generate_next_token, steps))
    return times


def follow_memory(case: str, path: Path, llama: Llama, device: str) -> None:
    conversation, token = (
        Conversation(our_session(path, device), device, 4096, llama.head_size),
        np.ones((1, 1), np.int64),
    )
    needed = weight_megabytes(path) + sum(value.tensor_size_in_bytes() for value in conversation.cache) / 2**20
    show_growth(f"{case}, {needed:.0f} MB of weights and cache, 4,096 tokens", 4096, lambda _: conversation.feed(token))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["135m:int4"], help=f"SIZE:PRECISION, with {', '.join(SIZES)}")
    parser.add_argument("--device", choices=("cpu", "gpu"), default=peers.default_device())
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 4096])
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--graph", action="store_true", help="also time the CUDA provider's graph mode")
    modes.add_argument("--genai", action="store_true", help="time our tokens through onnxruntime-genai instead")
    modes.add_argument("--memory", action="store_true", help="follow our memory instead")
    arguments = parser.parse_args()
    device, contexts = arguments.device, arguments.contexts
    if arguments.genai:
        import onnxruntime_genai as og

        og.register_execution_provider_library(onnxruntime_ep_mlx.EP_NAME, onnxruntime_ep_mlx.library_path())
    elif arguments.memory:
        our_session(written("tiny", "fp16", device), device)
        print(f"Before any model, host/GPU MB: {peers.host_megabytes():.0f}/{peers.device_megabytes():.0f}")
    else:
        columns = ("prefill mlx", "ort", "token mlx", "ort", "error", "ort graph")[: 5 + arguments.graph]
        print(f"{'ms':16}" + "".join(f"{column:>12}" for column in columns))
    for case in arguments.cases:
        size, precision = case.split(":")
        path, llama = written(size, precision, device), SIZES[size]
        if arguments.memory:
            follow_memory(case, path, llama, device)
            continue
        if arguments.genai:
            rows = [[figure] for figure in genai_milliseconds(path, llama, device, contexts)]
        else:
            rows = compare(path, llama, device, contexts, arguments.graph)
        for context, row in zip(contexts, rows, strict=True):
            print(f"{case:10}{context:6}" + "".join(f"{figure:12.4g}" for figure in row), flush=True)


if __name__ == "__main__":
    main()
