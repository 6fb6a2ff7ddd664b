"""Time speech models on streams of utterances that all differ in length, beside ONNX Runtime's own provider."""

import argparse
import os
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import onnx.parser
from onnxruntime import InferenceSession

import peers
import speak_and_transcribe as example
from memory import show_growth
from models import CACHE, downloaded, exported_by_optimum

LOOP = """<ir_version: 10, opset_import: ["" : 21]>
g (float[] x, int64 trips) => (float[] y) <bool yes = {1}> {
  y = Loop(trips, yes, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
    d = Identity(c)
    product = Mul(v, x)
    sum = Add(product, x)
    w = Tanh(sum)
  }>
}"""


@dataclass(frozen=True)
class Service:
    """`serve` takes a session for each file, then the utterance's number, which sets its length."""

    files: Callable[[], list[Path]]
    serve: Callable[..., np.ndarray]


def whisper_folder() -> Path:
    return exported_by_optimum("openai/whisper-tiny")


def silero_files() -> list[Path]:
    path = CACHE / "silero_vad/data/silero_vad.onnx"
    if not path.exists():
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", CACHE, "silero-vad==6.3"]
        subprocess.run(command, check=True)
        with zipfile.ZipFile(next(CACHE.glob("silero_vad-*.whl"))) as wheel:
            wheel.extract(path.relative_to(CACHE).as_posix(), CACHE)
    return [path]


def loop_files() -> list[Path]:
    CACHE.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(LOOP), CACHE / "loop.onnx")
    return [CACHE / "loop.onnx"]


def phonemes(number: int) -> list[int]:
    return np.random.default_rng(number).integers(14, 60, 30 + number * 37 % 131).tolist()


def piper(voice: InferenceSession, number: int) -> np.ndarray:
    return example.speak(voice, phonemes(number), noise=0)


def kokoro(voice: InferenceSession, number: int) -> np.ndarray:
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    ids = np.array([[0, *phonemes(number)[::4], 0]])
    return voice.run(None, {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)})[0].ravel()


def whisper(encoder: InferenceSession, decoder: InferenceSession, number: int) -> np.ndarray:
    features = np.random.default_rng(number).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    return np.array(example.decode(encoder, decoder, features, most=8 + number * 7 % 41))


def silero(detector: InferenceSession, number: int) -> np.ndarray:
    """Return the chance of speech in each chunk of a hum that swells and fades."""
    chunk, context = 512, 64
    seconds = np.arange(context + chunk * (60 + number * 7 % 101)) / 16000
    hum = sum(np.sin(2 * np.pi * (110 + number % 50) * k * seconds) / k for k in (1, 2, 5))
    samples = (0.2 * np.sin(9 * seconds) ** 2 * hum).astype(np.float32)[None]
    state, rate, chances = np.zeros((2, 1, 128), np.float32), np.array(16000), []
    for start in range(0, len(seconds) - context, chunk):
        feeds = {"input": samples[:, start : start + context + chunk], "state": state, "sr": rate}
        chance, state = detector.run(None, feeds)
        chances.append(chance)
    return np.concatenate(chances)


def loop(session: InferenceSession, number: int) -> np.ndarray:
    return session.run(None, {"x": np.linspace(-1, number, 16, dtype=np.float32), "trips": np.array(1000)})[0]


SERVICES = {
    "piper": Service(lambda: [downloaded(*example.VOICE)], piper),
    "kokoro": Service(lambda: [downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")], kokoro),
    "whisper": Service(lambda: [whisper_folder() / name for name in example.WHISPER_FILES], whisper),
    "silero": Service(silero_files, silero),
    "loop": Service(loop_files, loop),
}


def milliseconds(service: Service, provider: peers.Provider, count: int) -> float:
    """Return the mean time of an utterance, after one to warm up."""
    sessions = [peers.open_session(path, provider) for path in service.files()]
    service.serve(*sessions, 0)
    start = time.perf_counter()
    for number in range(1, count + 1):
        service.serve(*sessions, number)
    return 1e3 * (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SERVICES, help=f"some of {', '.join(SERVICES)}")
    parser.add_argument("--device", choices=("cpu", "gpu"), default=peers.default_device())
    parser.add_argument("--utterances", type=int, default=20)
    parser.add_argument("--memory", action="store_true", help="follow our memory instead")
    arguments = parser.parse_args()
    providers = peers.our_provider(arguments.device), peers.their_provider(arguments.device)
    if arguments.memory:
        for name in arguments.names:
            sessions = [peers.open_session(path, providers[0]) for path in SERVICES[name].files()]
            show_growth(name, arguments.utterances, partial(SERVICES[name].serve, *sessions))
        return
    print(f"{'':10}{'mlx ms':>10}{'ort ms':>10}{'speed-up':>10}")
    for name in arguments.names:
        ours, theirs = (milliseconds(SERVICES[name], provider, arguments.utterances) for provider in providers)
        print(f"{name:10}{ours:10.2f}{theirs:10.2f}{theirs / ours:10.2f}", flush=True)


if __name__ == "__main__":
    main()
