"""Time a token of Optimum's decoder exports, whose pasts grow, beside ONNX Runtime's own provider."""

import argparse
import os
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

import peers
from decoders import median_milliseconds, our_session
from models import exported_by_optimum

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def growing(
    session: ort.InferenceSession, pieces: Iterable[np.ndarray], head_size: int = 0, bound: bool = False
) -> Iterator[np.ndarray]:
    """Yield the logits after each piece. The presents become the next pasts, on the GPU if they are `bound`."""
    inputs = {value.name: value for value in session.get_inputs()}
    names = {name: name.replace("past_key_values", "present") for name in inputs if name.startswith("past")}
    pasts, total = {}, 0
    for piece in pieces:
        batch, count = piece.shape
        for name in names if total == 0 else ():
            _, heads, _, size = inputs[name].shape
            zeros = np.zeros((batch, heads, 0, head_size or size), "f2" if "16" in inputs[name].type else "f4")
            pasts[name] = ort.OrtValue.ortvalue_from_numpy(zeros) if bound else zeros
        total += count
        feeds = {"input_ids": piece, "attention_mask": np.ones((batch, total), np.int64)}
        if "position_ids" in inputs:
            feeds["position_ids"] = np.tile(np.arange(total - count, total), (batch, 1))
        if bound:
            binding = session.io_binding()
            binding.bind_output("logits", "cpu")
            for name, array in feeds.items():
                binding.bind_cpu_input(name, array)
            for name, present in names.items():
                binding.bind_ortvalue_input(name, pasts[name])
                binding.bind_output(present, "cuda")
            session.run_with_iobinding(binding)
            logits, *presents = binding.get_outputs()
            logits = logits.numpy()
        else:
            logits, *presents = session.run(["logits", *names.values()], feeds | pasts)
        pasts = dict(zip(names, presents, strict=True))
        yield logits[:, -1]


def measure(session: ort.InferenceSession, context: int, steps: int, bound: bool) -> tuple[float, np.ndarray]:
    tokens = np.random.default_rng(0).integers(0, 999, (1, context + steps + 1))
    logits = growing(session, np.split(tokens, range(context, context + steps + 1), axis=1), bound=bound)
    next(logits)
    return median_milliseconds(partial(next, logits), steps), next(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="on the Hugging Face hub")
    parser.add_argument("--device", choices=("cpu", "gpu"), default=peers.default_device())
    parser.add_argument("--contexts", type=int, nargs="+", default=[16, 512])
    parser.add_argument("--bound", action="store_true", help="keep the pasts on the GPU with IOBinding")
    arguments = parser.parse_args()
    device, bound = arguments.device, arguments.bound
    print(f"{'':42}{'mlx ms':>10}{'ort ms':>10}{'speed-up':>10}{'error':>10}")
    for model in arguments.models:
        path = exported_by_optimum(model) / "model.onnx"
        ours = our_session(path, device) if bound else peers.open_session(path, peers.our_provider(device))
        sessions = ours, peers.open_session(path, peers.their_provider(device))
        for context in arguments.contexts:
            (own, actual), (other, expected) = (measure(session, context, 80, bound) for session in sessions)
            error = np.abs(actual - expected).max() / np.abs(expected).max()
            print(f"{model:36}{context:6}{own:10.2f}{other:10.2f}{other / own:10.2f}{error:10.0e}", flush=True)


if __name__ == "__main__":
    main()
