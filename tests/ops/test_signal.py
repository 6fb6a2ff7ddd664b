import numpy as np
import pytest
from onnx import TensorProto

from harness import Case, Graph, Random, check, f16, f32, f64, given, i64, run, session, table, weight


def complex_of(x):
    return x[..., 0].astype(f64) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def parts_of(z):
    return np.stack([z.real, z.imag], -1)


def dft(shape, dtype, axis=1, length=None, inverse=0, onesided=0):
    def expect(x):
        z, at = complex_of(x), axis % x.ndim
        if inverse and onesided:
            return np.fft.irfft(z, length, at)[..., None]
        return parts_of(
            np.fft.ifft(z, length, at)
            if inverse
            else (np.fft.rfft(z.real, length, at) if onesided else np.fft.fft(z, length, at))
        )

    return Case(
        "DFT", Random(shape, dtype), length, axis, inverse=inverse, onesided=onesided, expect=expect, roundings=4
    )


# Direct, split into factors, and a prime beyond the direct limit.
test_dft = table(
    [dft((2, n, parts), t) for n in (1, 15, 400, 1024, 1031, 2 * 521) for parts in (1, 2) for t in (f32, f64)]
    + [
        dft((3, 9, 4, 2), t, axis, length, inverse=1)
        for t in (f16, f32)
        for axis in (0, -2)
        for length in (None, 2, 11)
    ]
    + [dft((2, n, 1), f32, onesided=1) for n in (8, 9, 2048)]
    + [dft((2, 5, 2), f64, length=length, inverse=1, onesided=1) for length in (None, 9, 4, 13)]
    + [dft((0, 4, 1), f32), Case("DFT", Random((2, 3, 6, 1)), opset=17, roundings=4)]
)


def stft(parts, dtype, step, window, length, onesided):
    def expect(x):
        size = length or len(window)
        frames = np.lib.stride_tricks.sliding_window_view(complex_of(x), size, 1)[:, ::step]
        spectrum = np.fft.fft(frames if window is None else frames * window)
        return parts_of(spectrum[..., : size // 2 + 1] if onesided else spectrum)

    return Case(
        "STFT", Random((2, 1500, parts), dtype), step, window, length, onesided=onesided, expect=expect, roundings=4
    )


test_stft = table(
    [stft(1, t, 160, weight((400,), t), None, 1) for t in (f16, f32, f64)]
    + [stft(2, f32, 7, None, 33, 0), stft(1, f32, 5000, weight((1024,)), 1024, 0)]
)


def test_lengths_may_change_between_runs(backend):
    g = Graph()
    ours = session(g.model(g.DFT(Random((1, 12, 1)), given(4, i64), given(1, i64))), backend)
    feeds = g.feeds()
    for length in (4, 12, 17, 4):
        actual = run(ours, feeds | {"v1": np.array(length)})[0]
        np.testing.assert_allclose(actual, parts_of(np.fft.fft(complex_of(feeds["v0"]), length, 1)), atol=1e-5)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic, backend):
    a0, a1, a2 = {"HannWindow": (0.5, 0.5, 0), "HammingWindow": (25 / 46, 21 / 46, 0)}.get(op, (0.42, 0.5, 0.08))
    angles = 2 * np.pi * np.arange(11) / (10 + periodic)
    for dtype in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16):
        g = Graph()
        result = getattr(g, op)(given(11, i64), periodic=periodic, output_datatype=dtype)
        check(g, [result], backend, expect=lambda _: a0 - a1 * np.cos(angles) + a2 * np.cos(2 * angles))


test_mel = table([Case("MelWeightMatrix", given(bands, i64), 400, 16000, 20.0, 7600.0) for bands in (8, 80)])


def test_the_phase_of_a_negative_mean_is_pi(backend):
    """Kokoro's vocoder turns to noise if it is minus pi."""
    g = Graph()
    ours = session(g.model(g.STFT(Random((1, 100, 1), low=-2, high=-1), 5, None, 20)), backend)
    assert (ours.run(None, g.feeds())[0][:, :, 0, 1] > 0).all()
