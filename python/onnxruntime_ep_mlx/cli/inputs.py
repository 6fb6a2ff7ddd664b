"""Makes inputs that a model can be expected to accept, going by their names, types and shapes."""

import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

Feeds = dict[str, np.typing.NDArray[Any]]

_SEQUENCE, _IMAGE, _SAMPLES, _SMALL_VOCABULARY = 32, 224, 16000, 30
_STATE = "(?<!hidden_)state"


def _dimensions(value: onnx.ValueInfoProto) -> list[int | str]:
    """Each is a size or a name, which may be empty."""
    dimensions = value.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dimensions]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    if not value.type.HasField("tensor_type"):
        raise ValueError(f"input {value.name!r} is not a tensor")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def _guess(value: onnx.ValueInfoProto, axis: int, name: str, known: Mapping[str, int]) -> int:
    rank = len(_dimensions(value))
    if name in known:
        return known[name]
    if "+" in name or "total" in name:
        past = max((size for key, size in known.items() if "past" in key and "+" not in key), default=0)
        return past + next((size for key, size in known.items() if key.startswith("seq")), _SEQUENCE)
    if "past" in name or ("past" in value.name and "encoder" not in value.name and axis == rank - 2):
        return 0
    if "batch" in name or axis == 0 or re.search(_STATE, value.name):
        return 1
    if _dtype(value).kind == "f" and rank == 4 and "past" not in value.name:
        return 3 if "channel" in name or axis == 1 else _IMAGE
    return _SAMPLES if _dtype(value).kind == "f" and rank == 2 else _SEQUENCE


def _vocabulary(model: onnx.ModelProto, name: str) -> int:
    rows = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer if tensor.dims}
    tables = [node.input[0] for node in model.graph.node if node.op_type == "Gather" and node.input[1] == name]
    return min((rows[table] for table in tables if table in rows), default=_SMALL_VOCABULARY)


def _values(model: onnx.ModelProto, value: onnx.ValueInfoProto, shape: list[int], length: int, seed: int) -> Any:
    name, kind, rng = value.name.lower(), _dtype(value).kind, np.random.default_rng(seed)
    if re.search("mask|speed|scale", name):
        return np.ones(shape)
    if re.search(f"type_id|segment|{_STATE}|^sid$", name) or kind == "b":
        return np.zeros(shape)
    if kind == "O":
        return np.full(shape, "text")
    if kind not in "iu":
        return rng.standard_normal(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if re.search("^sr$|rate", name):
        return np.full(shape, _SAMPLES)
    return np.full(shape, length) if "len" in name else rng.integers(0, _vocabulary(model, value.name), shape)


def make_feeds(
    model: onnx.ModelProto, arguments: Namespace, dimensions: Mapping[str, int] | None = None, seed: int = 0
) -> Feeds:
    """What `--inputs` and `--shape` say of one input also sizes the dimensions of the same name in others."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: value for value in model.graph.input if value.name not in weights}
    feeds: Feeds = {}
    if arguments.inputs:
        try:
            feeds = dict(np.load(arguments.inputs))
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise ValueError(f"{arguments.inputs} is not a readable .npz file: {error}") from error
    shapes = dict(arguments.shape) | {name: list(array.shape) for name, array in feeds.items()}
    if unknown := shapes.keys() - inputs.keys():
        raise ValueError(f"there is no input {min(unknown)!r}, only {', '.join(inputs)}")
    known = {
        dimension: size
        for name, shape in shapes.items()
        for dimension, size in zip(_dimensions(inputs[name]), shape, strict=False)
        if isinstance(dimension, str) and dimension
    } | dict(dimensions or {})
    named = {d for value in inputs.values() for d in _dimensions(value) if isinstance(d, str)}
    if unknown := known.keys() - named:
        raise ValueError(f"there is no dimension {min(unknown)!r}, only {', '.join(sorted(named))}")

    length = 1
    for number, (name, value) in enumerate(inputs.items()):
        declared = _dimensions(value)
        guessed = [d if isinstance(d, int) else _guess(value, axis, d, known) for axis, d in enumerate(declared)]
        swept = {axis: guessed[axis] for axis, d in enumerate(declared) if d in (dimensions or {})}
        shape = [swept.get(axis, size) for axis, size in enumerate(shapes.get(name, guessed))]
        length = shape[-1] if number == 0 and shape else length
        if name not in feeds:
            feeds[name] = np.asarray(_values(model, value, shape, length, 1000 * seed + number)).astype(_dtype(value))
    return feeds
