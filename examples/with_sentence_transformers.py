"""Embed sentences with sentence-transformers, whose ONNX back end runs on this provider.

Needs: pip install "sentence-transformers[onnx]"
"""

import onnxruntime
from sentence_transformers import SentenceTransformer

import onnxruntime_ep_mlx

SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping.", "Interest rates rose again."]


def main() -> None:
    onnxruntime_ep_mlx.register_execution_provider_library()
    settings = {"provider": onnxruntime_ep_mlx.EP_NAME, "file_name": "onnx/model.onnx"}
    model = SentenceTransformer("Xenova/all-MiniLM-L6-v2", backend="onnx", device="cpu", model_kwargs=settings)
    session: onnxruntime.InferenceSession = model[0].auto_model.session
    print("Provider:", session.get_providers()[0])
    vectors = model.encode(SENTENCES, normalize_embeddings=True)
    for sentence, likeness in zip(SENTENCES, vectors @ vectors[0], strict=True):
        print(f"{likeness:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
