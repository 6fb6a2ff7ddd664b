"""Tensors that the caller keeps on the GPU."""

import numpy as np
import onnxruntime as ort
import pytest

from harness import (
    HAS_GPU,
    RUNS,
    Graph,
    Random,
    assert_close,
    cpu_session,
    f32,
    f64,
    given,
    i64,
    session,
    u8,
    weight,
    with_gpu_memory,
)

with_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@with_gpu
@pytest.mark.parametrize("make", [with_gpu_memory, session])
def test_values_on_the_gpu_reach_kernels_shapes_and_host_steps(make, backend):
    g = Graph()
    x = g.Reshape(Random((12,)), given([3, 4], i64))
    outputs = g.MatMul(x, weight((4, 5))), g.NonZero(g.Relu(x)), g.NonZero("v0")
    model = g.model(*outputs)
    with_gpu_memory(model, backend)
    ours, theirs = make(model, backend), cpu_session(model)
    for seed in range(RUNS):
        feeds = g.feeds(seed)
        on_gpu = {name: ort.OrtValue.ortvalue_from_numpy(value, "cuda", 0) for name, value in feeds.items()}
        for given_feeds in (feeds, on_gpu):
            for actual, expected in zip(ours.run(None, given_feeds), theirs.run(None, feeds), strict=True):
                assert_close(actual, expected, roundings=2)


@with_gpu
@pytest.mark.parametrize("size", [1, 8207, 1_100_001])
def test_tensors_of_any_size_at_odd_addresses(size, tuned):
    import torch

    g = Graph()
    outputs = g.BitwiseNot(Random((size,), u8, 0, 255)), g.Neg(Random((3,)))
    ours = with_gpu_memory(g.model(*outputs), tuned)
    binding = ours.io_binding()
    for seed in range(2 * RUNS):
        feeds, memory = g.feeds(seed), torch.zeros(2, size + seed + 1, dtype=torch.uint8, device="cuda")
        x, y = memory[:, seed:-1]
        x.copy_(torch.from_numpy(feeds["v0"]))
        binding.bind_input("v0", "cuda", 0, u8, x.shape, x.data_ptr())
        binding.bind_cpu_input("v1", feeds["v1"])
        binding.bind_output(outputs[0], "cuda", 0, u8, y.shape, y.data_ptr())
        binding.bind_output(outputs[1])
        ours.run_with_iobinding(binding)
        np.testing.assert_array_equal(memory[1].cpu(), np.r_[[0] * seed, ~feeds["v0"], 0])
        np.testing.assert_array_equal(binding.get_outputs()[1].numpy(), -feeds["v1"])


@with_gpu
def test_torch_tensors_are_read_after_their_kernels(tuned):
    import torch

    g = Graph()
    output = g.MatMul(Random((64, 64)), weight((64, 64)))
    ours = with_gpu_memory(g.model(output), tuned)
    binding = ours.io_binding()
    for seed in range(RUNS):
        x, y = torch.zeros(64, 64, device="cuda"), torch.empty(64, 64, device="cuda")
        binding.bind_input("v0", "cuda", 0, f32, x.shape, x.data_ptr())
        binding.bind_output(output, "cuda", 0, f32, y.shape, y.data_ptr())
        torch.cuda._sleep(20_000_000)
        x += seed
        ours.run_with_iobinding(binding)
        assert_close(y.cpu().numpy(), np.full((64, 64), seed, f64) @ weight((64, 64)), roundings=10)


def test_the_option_alone_names_the_function_that_it_needs():
    g = Graph()
    with pytest.raises(Exception, match="append_to_session_options"):
        session(g.model(g.Neg(Random((2,)))), {"memory": "gpu"})


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_without_a_gpu_it_is_an_error_and_spoils_no_other_session():
    g = Graph()
    model = g.model(g.Neg(Random((2,))))
    with pytest.raises(Exception, match="no GPU back end"):
        with_gpu_memory(model, {})
    assert_close(session(model, {}).run(None, g.feeds())[0], -g.feeds()["v0"])
