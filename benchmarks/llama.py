"""Llama-shaped decoders with random weights."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from models import CACHE


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    inner: int
    heads: int
    cache_heads: int
    vocabulary: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads


SIZES = {
    "tiny": Llama(2, 128, 160, 4, 2, 99),
    "135m": Llama(30, 576, 1536, 9, 3, 49152),
    "1b": Llama(16, 2048, 8192, 32, 8, 128256),
    "8b": Llama(32, 4096, 14336, 32, 8, 128256),
}
POSITIONS, BLOCK, PAGE = 8192, 32, 4096


class _Writer:
    """Builds the graph that onnxruntime-genai's builder would, with prune_lm_head."""

    def __init__(self, path: Path, dtype: type, quantised: bool, overlaps: bool) -> None:
        self.overlaps = overlaps
        self.data, self.dtype, self.quantised = path.with_suffix(".data"), np.dtype(dtype), quantised
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.regions: dict[str, tuple[int, int]] = {}
        self.data.write_bytes(b"")

    def node(self, op: str, *inputs: Any, outputs: int | list[str] = 1, **attributes: Any) -> Any:
        names = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
        self.nodes.append(helper.make_node(op, inputs, names, f"{op}{len(self.nodes)}", **attributes))
        return names[0] if len(names) == 1 else names

    def constant(self, values: Any) -> str:
        self.weights.append(onnx.numpy_helper.from_array(np.asarray(values), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, kind: str, *shape: int) -> str:
        dtype = np.dtype(np.uint8) if kind == "codes" else self.dtype
        size = int(np.prod(shape)) * dtype.itemsize
        if not self.overlaps or self.regions.get(kind, (0, 0))[1] < size:
            # A prime period keeps the rows of a matrix apart.
            noise = np.random.default_rng(len(self.weights)).random(1_000_003)
            values = {"codes": 256 * noise, "scales": 0.004 * (noise - 0.5), "matrix": 0.04 * (noise - 0.5)}[kind]
            with self.data.open("ab") as file:
                self.regions[kind] = file.tell(), size
                np.resize(
                    values.astype(dtype), (size // PAGE + 1 + 1024 * self.overlaps) * PAGE // dtype.itemsize
                ).tofile(file)
        # ONNX Runtime would merge equal weights.
        offset = self.regions[kind][0] + PAGE * len(self.weights) * self.overlaps
        tensor = onnx.TensorProto(name=f"w{len(self.weights)}", dims=shape, data_location=onnx.TensorProto.EXTERNAL)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(dtype)
        for key, value in (("location", self.data.name), ("offset", offset), ("length", size)):
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        return tensor.name

    def linear(self, x: str, depth: int, columns: int, **names: Any) -> str:
        if not self.quantised:
            return self.node("MatMul", x, self.random("matrix", depth, columns), **names)
        blocks = depth // BLOCK
        parts = self.random("codes", columns, blocks, BLOCK // 2), self.random("scales", columns * blocks)
        sizes = {
            "K": depth,
            "N": columns,
            "bits": 4,
            "block_size": BLOCK,
            "accuracy_level": 4 * (self.dtype.itemsize > 2),
        }
        return self.node("MatMulNBits", x, *parts, domain="com.microsoft", **sizes, **names)

    def norm(self, x: str, skip: str, width: int) -> tuple[str, str]:
        names = [f"normed{len(self.nodes)}", "", "", f"sum{len(self.nodes)}"]
        scale = self.constant(np.ones(width, self.dtype))
        self.node(
            "SkipSimplifiedLayerNormalization", x, skip, scale, outputs=names, domain="com.microsoft", epsilon=1e-5
        )
        return names[0], names[3]


def written(size: str, precision: str, device: str) -> Path:
    """Return the path of a model. One of int4 computes in float16 on a GPU, and in float32 on the CPU."""
    path, llama = CACHE / f"llama-{size}-{precision}-{device}.onnx", SIZES[size]
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    is_half = precision == "fp16" or (precision, device) == ("int4", "gpu")
    dtype = np.float16 if is_half else np.float32
    # Weights that overlap in the file are copied apart on their way to a GPU, but would share a CPU's caches.
    w = _Writer(path.with_suffix(f".{os.getpid()}.partial"), dtype, precision == "int4", overlaps=device == "gpu")
    element = helper.np_dtype_to_tensor_dtype(w.dtype)
    inputs = [
        helper.make_tensor_value_info(name, 7, ["batch", f"{name}_length"]) for name in ("input_ids", "attention_mask")
    ]
    outputs = [helper.make_tensor_value_info("logits", element, ["batch", 1, llama.vocabulary])]

    counts = w.node("ReduceSum", "attention_mask", w.constant([1]), keepdims=0)
    last_rows = w.node("Cast", w.node("Sub", counts, w.constant([1])), to=6)
    total = w.node("Cast", w.node("Gather", w.node("Shape", "attention_mask"), w.constant(1)), to=6)
    angles = np.arange(POSITIONS)[:, None] * 1e4 ** -np.linspace(0, 1, llama.head_size // 2, endpoint=False)
    tables = [w.constant(function(angles).astype(w.dtype)) for function in (np.cos, np.sin)]
    y = residual = w.node("Gather", w.random("matrix", llama.vocabulary, llama.width), "input_ids")
    for layer in range(llama.layers):
        pasts, presents = ([f"{time}.{layer}.{x}" for x in ("key", "value")] for time in ("past_key_values", "present"))
        for values, names, length in ((inputs, pasts, "past_length"), (outputs, presents, "total_length")):
            shape = ["batch", llama.cache_heads, length, llama.head_size]
            values += [helper.make_tensor_value_info(name, element, shape) for name in names]
        x, residual = w.norm(y, residual, llama.width)
        qkv = w.linear(x, llama.width, llama.width + 2 * llama.cache_heads * llama.head_size)
        settings = {"num_heads": llama.heads, "kv_num_heads": llama.cache_heads, "do_rotary": 1}
        operands, results = (qkv, "", "", *pasts, last_rows, total, *tables), [f"attended{layer}", *presents]
        w.node("GroupQueryAttention", *operands, outputs=results, domain="com.microsoft", **settings)
        x, residual = w.norm(w.linear(results[0], llama.width, llama.width), residual, llama.width)
        gate, up = (w.linear(x, llama.width, llama.inner) for _ in range(2))
        y = w.linear(w.node("Mul", w.node("Mul", gate, w.node("Sigmoid", gate)), up), llama.inner, llama.width)
    last = w.node("Gather", w.norm(y, residual, llama.width)[0], w.constant([-1]), axis=1)
    w.linear(last, llama.width, llama.vocabulary, outputs=["logits"])

    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(w.nodes, "llama", inputs, outputs, w.weights)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
    return partial.rename(path)


def weight_megabytes(path: Path) -> float:
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    return sum(np.prod(t.dims) * helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in tensors) / 2**20


def for_genai(path: Path, llama: Llama) -> Path:
    """Return a folder in which onnxruntime-genai finds the model."""
    folder = path.with_suffix("")
    folder.mkdir(exist_ok=True)
    for file in (path, *CACHE.glob(f"{path.stem}.*.data")):
        if not (folder / file.name).exists():
            (folder / file.name).hardlink_to(file)
    decoder = {
        "filename": path.name,
        "head_size": llama.head_size,
        "hidden_size": llama.width,
        "num_attention_heads": llama.heads,
        "num_hidden_layers": llama.layers,
        "num_key_value_heads": llama.cache_heads,
    }
    model = {"type": "llama", "context_length": POSITIONS, "vocab_size": llama.vocabulary, "decoder": decoder}
    tokens = {f"{kind}_token_id": 0 for kind in ("bos", "eos", "pad")}
    settings = {"model": model | tokens, "search": {"past_present_share_buffer": True}}
    (folder / "genai_config.json").write_text(json.dumps(settings))
    return folder
