"""Rank sentences by their likeness to a question with MiniLM, on this provider and on ONNX Runtime's CPU one."""

import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxruntime_ep_mlx

MODEL = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How can I make my model run faster?"
SENTENCES = [
    "The bakery opens at seven on weekdays.",
    "Fusing kernels speeds up neural network inference.",
    "Otters hold hands while they sleep.",
    "A lighter car accelerates more quickly.",
]


def embed(session: onnxruntime.InferenceSession, feeds: dict[str, np.ndarray]) -> tuple[np.ndarray, float]:
    """Return the vector of each token, and the median time of a run in milliseconds."""
    times = []
    for _ in range(100):
        start = time.perf_counter()
        tokens = session.run(None, feeds)[0]
        times.append(time.perf_counter() - start)
    return tokens, 1e3 * float(np.median(times))


def main() -> None:
    path = hf_hub_download(MODEL, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    texts = tokenizer.encode_batch([QUESTION, *SENTENCES])
    feeds = {
        "input_ids": np.array([text.ids for text in texts]),
        "attention_mask": np.array([text.attention_mask for text in texts]),
        "token_type_ids": np.array([text.type_ids for text in texts]),
    }

    onnxruntime_ep_mlx.register_execution_provider_library()
    tokens, ours = embed(onnxruntime.InferenceSession(path, providers=["MLXExecutionProvider"]), feeds)
    expected, theirs = embed(onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), feeds)

    vectors = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print(QUESTION)
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")
    print(f"\nDevice: {onnxruntime_ep_mlx.default_device()}")
    print(f"Largest difference from ONNX Runtime's CPU provider: {np.abs(tokens - expected).max():.1e}")
    print(f"MLX provider: {ours:.2f} ms; CPU provider: {theirs:.2f} ms")


if __name__ == "__main__":
    main()
