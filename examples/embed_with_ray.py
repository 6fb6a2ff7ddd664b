"""Embed the lines of text files on a Ray cluster, with one GPU or one CPU core for each actor.

Needs: pip install "ray[data]" huggingface_hub tokenizers
"""

import argparse

import numpy as np
import ray

import onnxruntime_ep_mlx

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    def __init__(self) -> None:
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_truncation(256)
        # A few lengths that come back are replayed on a GPU.
        self.tokenizer.enable_padding(pad_to_multiple_of=16)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        # Ray shows each actor only its own GPU, which is then number 0.
        onnxruntime_ep_mlx.append_to_session_options(options)
        self.session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        texts = self.tokenizer.encode_batch(list(batch["text"]))
        ids, mask = np.array([text.ids for text in texts]), np.array([text.attention_mask for text in texts])
        tokens = self.session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        sums = tokens.sum(axis=1, where=mask[..., None] == 1)
        return batch | {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="a file, or a folder of them")
    parser.add_argument("output", help="a folder for Parquet files")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--address", default="local", help="of a cluster; by default one is started here")
    arguments = parser.parse_args()

    # Reading and writing need a core too.
    local = {"num_cpus": arguments.actors + 1, "include_dashboard": False} if arguments.address == "local" else {}
    ray.init(arguments.address, **local)
    resources = {"num_gpus": 1} if onnxruntime_ep_mlx.default_device() == "gpu" else {"num_cpus": 1}
    actors = ray.data.ActorPoolStrategy(size=arguments.actors)
    lines = ray.data.read_text(arguments.texts, encoding="utf-8-sig")
    lines.map_batches(Embedder, batch_size=32, compute=actors, **resources).write_parquet(arguments.output)


if __name__ == "__main__":
    main()
