"""Speak a sentence to a WAV file with Piper, then transcribe that file with Whisper.

It needs the espeak-ng program, transformers, and Whisper as exported by optimum-onnx:
optimum-cli export onnx -m openai/whisper-tiny FOLDER
"""

import argparse
import json
import subprocess
import wave
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession

import onnxruntime_ep_mlx

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
WHISPER_FILES = ("encoder_model.onnx", "decoder_model_merged.onnx")
WHISPER_RATE = 16000
# Start of transcript, English, transcribe, no timestamps.
PROMPT = (50258, 50259, 50359, 50363)
END = 50257


def speak(voice: InferenceSession, ids: list[int], noise: float = 1) -> np.ndarray:
    """Return the samples for a list of phoneme ids."""
    scales = np.array([0.667 * noise, 1, 0.8 * noise], np.float32)
    return voice.run(None, {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales})[
        0
    ].ravel()


def decode(encoder: InferenceSession, decoder: InferenceSession, features: np.ndarray, most: int = 200) -> list[int]:
    """Return the likeliest token of each step, given log-mel features."""
    feeds = {"encoder_hidden_states": encoder.run(None, {"input_features": features})[0]}
    for past in (value for value in decoder.get_inputs() if value.name.startswith("past")):
        feeds[past.name] = np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32)
    pasts = [value.name.replace("present", "past_key_values") for value in decoder.get_outputs()[1:]]
    tokens: list[int] = []
    while len(tokens) < most and END not in tokens:
        feeds |= {"input_ids": np.array([tokens[-1:] or PROMPT]), "use_cache_branch": np.array([bool(tokens)])}
        logits, *presents = decoder.run(None, feeds)
        # Only the first step computes the keys and values of the audio.
        feeds |= {name: x for name, x in zip(pasts, presents, strict=True) if not tokens or "decoder" in name}
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def transcribe(encoder: InferenceSession, decoder: InferenceSession, path: Path, folder: Path) -> str:
    """Return the text of a mono, 16-bit WAV file."""
    from transformers import WhisperProcessor

    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        length = len(samples) * WHISPER_RATE // file.getframerate()
    samples = np.fft.irfft(np.fft.rfft(samples), length) * length / len(samples)
    processor = WhisperProcessor.from_pretrained(folder)
    features = processor(samples, sampling_rate=WHISPER_RATE, return_tensors="np").input_features
    return processor.decode(decode(encoder, decoder, features), skip_special_tokens=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("whisper", type=Path, help="the folder of the export")
    parser.add_argument("--text", default="The quick brown fox jumps over the lazy dog.")
    parser.add_argument("--wav", type=Path, default=Path("speech.wav"))
    arguments = parser.parse_args()

    onnxruntime_ep_mlx.register_execution_provider_library()
    onnxruntime.set_default_logger_severity(3)
    paths = [hf_hub_download(*VOICE), *(arguments.whisper / name for name in WHISPER_FILES)]
    voice, encoder, decoder = (InferenceSession(path, providers=["MLXExecutionProvider"]) for path in paths)

    config = json.loads(Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_bytes())
    command = ["espeak-ng", "-q", "--ipa", "-v", config["espeak"]["voice"], "--stdin"]
    phonemes = " ".join(subprocess.check_output(command, input=arguments.text, encoding="utf-8").split())
    table = config["phoneme_id_map"]
    ids = [number for symbol in f"^{phonemes}." if symbol in table for number in table[symbol] + table["_"]]
    samples = speak(voice, ids + table["$"])
    with wave.open(str(arguments.wav), "wb") as file:
        file.setparams((1, 2, config["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((32767 * samples.clip(-1, 1)).astype("<i2").tobytes())
    print(f"Wrote {arguments.wav}")
    print("Heard:", transcribe(encoder, decoder, arguments.wav, arguments.whisper))


if __name__ == "__main__":
    main()
