"""Runs spoiled models, which may fail but not crash: mutations.py FIRST COUNT. Prints each seed before its run."""

import contextlib
import importlib
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import harness
import onnxruntime_ep_mlx
from random_graphs import Generator

NUMBERS = [-(2**63), -(2**31) - 1, -100, -3, -2, -1, 0, 0, 1, 2, 3, 7, 100, 2**31, 2**40, 2**63 - 1]


def spoiled_array(rng, array):
    if array.dtype.kind == "i" and array.size > 0 and rng.random() < 0.7:
        array = array.copy()
        array.flat[rng.integers(array.size)] = np.array(rng.choice(NUMBERS)).astype(array.dtype)
        return array
    shape = list(array.shape)
    axis = rng.integers(len(shape) + 1)
    shape[axis : axis + rng.integers(2)] = [rng.choice([0, 1, 2, 5])] * rng.integers(2)
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)


def spoil(rng, model, feeds):
    lists = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS)
    attributes = [each for node in model.graph.node for each in node.attribute if each.type in lists]
    targets = [*attributes, *model.graph.initializer, *feeds]
    target = targets[rng.integers(len(targets))]
    if isinstance(target, str):
        feeds[target] = spoiled_array(rng, feeds[target])
    elif isinstance(target, onnx.TensorProto):
        target.CopyFrom(numpy_helper.from_array(spoiled_array(rng, numpy_helper.to_array(target)), target.name))
    elif target.type == onnx.AttributeProto.INT:
        target.i = rng.choice(NUMBERS)
    else:
        target.ints[:] = spoiled_array(rng, np.array(target.ints, np.int64)).ravel()


def attempt(seed, backend):
    """Returns whether the provider took the model."""
    rng = np.random.default_rng(seed)
    if seed % 4 == 0:
        generator = Generator(seed)
        model, feeds = generator.model, generator.g.feeds()
    else:
        case = BY_OPERATOR[rng.integers(len(BY_OPERATOR))]
        case = case[rng.integers(len(case))]
        model, feeds = case.graph.model(*case.outputs), case.graph.feeds()
    for _ in range(rng.integers(1, 3)):
        spoil(rng, model, feeds)
    try:
        ours = harness.session(model, backend | {"max_loop_trips": "200"})
    except Exception:
        return False
    with contextlib.suppress(Exception):
        harness.run(ours, feeds)
    return True


if __name__ == "__main__":
    onnxruntime_ep_mlx.register_execution_provider_library()
    for path in sorted((Path(__file__).parent / "ops").glob("test_*.py")):
        importlib.import_module(f"ops.{path.stem}")
    BY_OPERATOR = [
        [case for case in harness.CASES if case.op == op] for op in sorted({case.op for case in harness.CASES})
    ]
    first, count = map(int, sys.argv[1:])
    taken = 0
    for seed in range(first, first + count):
        print(seed, flush=True)
        taken += sum(attempt(seed, each) for each in harness.BACKENDS.values() if each["backend"] == "tuned") > 0
    print("taken", taken)
