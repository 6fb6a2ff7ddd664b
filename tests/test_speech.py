"""Speech models, each as one partition, on utterances of different lengths."""

import subprocess
import sys

import numpy as np
import pytest

import speech
from harness import cpu_session, session
from speech import SERVICES, example

full = pytest.mark.full


def ours(name, backend):
    return [session(path, backend, optimise=True) for path in SERVICES[name].files()]


def theirs(name, optimise=True):
    return [cpu_session(path, optimise) for path in SERVICES[name].files()]


@pytest.mark.parametrize("name", ["piper", "silero", "loop", pytest.param("whisper", marks=full)])
def test_matches(name, tuned):
    sessions = ours(name, tuned), theirs(name)
    for number in range(4):
        actual, expected = (SERVICES[name].serve(*each, number) for each in sessions)
        scale = np.abs(expected).max() if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 * scale, strict=True)


def spectrogram(samples):
    frames = np.lib.stride_tricks.sliding_window_view(samples, 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


@full
def test_kokoro_is_as_close_as_onnx_runtime_is_to_itself(tuned):
    """The waveform is chaotic, so only its length and its spectrum can be compared."""
    sessions = ours("kokoro", tuned), theirs("kokoro"), theirs("kokoro", optimise=False)
    distances = []
    for number in range(4):
        actual, optimised, expected = (speech.kokoro(*each, number) for each in sessions)
        assert len(actual) == len(expected)
        distances.append([np.linalg.norm(spectrogram(x) - spectrogram(expected)) for x in (actual, optimised)])
    our_distance, their_distance = np.linalg.norm(distances, axis=0)
    assert our_distance <= 2 * their_distance


@full
def test_whisper_hears_espeak(tuned, tmp_path):
    wav = tmp_path / "spoken.wav"
    subprocess.run(["espeak-ng", "-s", "130", "-w", wav, "Hello world, this is a test."], check=True)
    heard = example.transcribe(*ours("whisper", tuned), wav, speech.whisper_folder())
    assert heard == example.transcribe(*theirs("whisper"), wav, speech.whisper_folder())
    assert heard.lower().startswith("hello world")


@full
def test_the_example(tmp_path):
    command = [sys.executable, example.__file__, speech.whisper_folder(), "--text", "It is a fine day."]
    assert "fine day" in subprocess.check_output(command, cwd=tmp_path, text=True).lower()
    assert (tmp_path / "speech.wav").stat().st_size > 20_000
