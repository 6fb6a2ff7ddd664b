"""Chat with SmolLM2, with its cache bound once and updated in place on the device that runs it."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_mlx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def built(folder: Path, precision: str, device: str) -> Path:
    """Convert the model with onnxruntime-genai's builder, on first use."""
    folder /= f"smollm2-{precision}-{device}"
    if not (folder / "tokenizer.json").exists():
        target = ["-p", precision, "-e", "cuda" if device == "gpu" else "cpu", "-o", folder, "-c", folder / "source"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODEL]
        subprocess.run(
            [*builder, *target, "--extra_options", "hf_token=false", "prune_lm_head=true"],
            check=True,
            stdout=sys.stderr,
        )
    return folder


class Conversation:
    """Feeds tokens to a decoder whose past and present are one buffer. Lower `length` to rewind."""

    def __init__(
        self, session: ort.InferenceSession, device: str, capacity: int, head_size: int, batch: int = 1
    ) -> None:
        self.session, self.binding, self.length = session, session.io_binding(), 0
        self.cache = []
        for past in (value for value in session.get_inputs() if value.name.startswith("past")):
            zeros = np.zeros(
                (batch, past.shape[1], capacity, head_size), np.float16 if "16" in past.type else np.float32
            )
            self.cache.append(ort.OrtValue.ortvalue_from_numpy(zeros, "cuda" if device == "gpu" else "cpu", 0))
            self.binding.bind_ortvalue_input(past.name, self.cache[-1])
            self.binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), self.cache[-1])
        output = session.get_outputs()[0]
        self.gives_only_last = output.shape[1] == 1
        self.logits = np.empty((batch, 0, output.shape[2]), np.float16 if "16" in output.type else np.float32)

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        """Take tokens [batch, count], and return the logits for the next, which the next call overwrites."""
        total = self.length + tokens.shape[1]
        rows = 1 if self.gives_only_last else tokens.shape[1]
        if self.logits.shape[1] != rows:
            self.logits = np.empty((len(tokens), rows, self.logits.shape[2]), self.logits.dtype)
            self.binding.bind_output("logits", "cpu", 0, self.logits.dtype, self.logits.shape, self.logits.ctypes.data)
        self.binding.bind_cpu_input("input_ids", tokens)
        self.binding.bind_cpu_input("attention_mask", np.ones((len(tokens), total), np.int64))
        self.session.run_with_iobinding(self.binding)
        self.length = total
        return self.logits[:, -1]

    def continue_from(self, prompt: list[int]) -> Iterator[int]:
        """Yield the likeliest tokens, without end."""
        tokens = prompt
        while True:
            tokens = [int(self.feed(np.array([tokens]))[0].astype(np.float32, copy=False).argmax())]
            yield tokens[0]


def main() -> None:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="where the converted model is kept")
    parser.add_argument("--precision", choices=("int4", "fp16", "fp32"), default="int4")
    parser.add_argument("--most", type=int, default=256, help="tokens in an answer")
    arguments = parser.parse_args()

    device, capacity = onnxruntime_ep_mlx.default_device(), 4096
    folder = built(arguments.models, arguments.precision, device)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    options = ort.SessionOptions()
    onnxruntime_ep_mlx.append_to_session_options(options, {"memory": "gpu" if device == "gpu" else "host"})
    conversation = Conversation(ort.InferenceSession(folder / "model.onnx", options), device, capacity, head_size=64)
    start_of_turn, end_of_turn = (tokenizer.token_to_id(f"<|im_{side}|>") for side in ("start", "end"))
    tokenizer.encode_special_tokens = True

    def turn(text: str) -> list[int]:
        return [start_of_turn, *tokenizer.encode(text).ids]

    close = [end_of_turn, *tokenizer.encode("\n").ids]
    print("Ask something. Ctrl-D ends the chat.", file=sys.stderr)
    for question in sys.stdin:
        prompt = turn(f"user\n{question.strip()}") + close + turn("assistant\n")
        if conversation.length + len(close) + len(prompt) + arguments.most > capacity:
            print("The context is full, so the chat starts anew.", file=sys.stderr)
            conversation.length = 0
        stream, times = DecodeStream(skip_special_tokens=True), []
        for token in conversation.continue_from(close * (conversation.length > 0) + prompt):
            times.append(time.perf_counter())
            if token == end_of_turn or len(times) > arguments.most:
                break
            print(stream.step(tokenizer, token) or "", end="", flush=True)
        print(f"\n[{(len(times) - 1) / max(times[-1] - times[0], 1e-9):.0f} tokens per second]")


if __name__ == "__main__":
    main()
