"""Time Llama-shaped decoders with random weights beside ONNX Runtime's own provider, with the cache bound."""

import argparse
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "examples"))

import onnx
import onnxruntime as ort
from onnx import helper

import peers
from chat import Conversation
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
POSITIONS, BLOCK, PREFILL_CHUNK, PAGE = 8192, 32, 512, 4096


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


def our_session(path: Path, device: str) -> ort.InferenceSession:
    import onnxruntime_ep_mlx

    options = ort.SessionOptions()
    options.intra_op_num_threads = peers.cores()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    onnxruntime_ep_mlx.append_to_session_options(options, {"device": device, "memory": device.replace("cpu", "host")})
    return ort.InferenceSession(path, options, enable_fallback=0)


def median_milliseconds(step: Any, count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * float(np.median(times[count // 2 :]))


def measure(
    session: ort.InferenceSession, llama: Llama, device: str, context: int
) -> tuple[float, float, float, np.ndarray]:
    """Return the time for the prompt and for one token after it, the GPU memory in use, and the first logits."""
    steps = 80 if device == "gpu" else 30
    conversation = Conversation(session, device, context + steps + 1, llama.head_size)
    prompt = np.random.default_rng(0).integers(0, llama.vocabulary, (1, context))

    def prefill() -> None:
        conversation.length = 0
        for start in range(0, context, PREFILL_CHUNK):
            conversation.feed(prompt[:, start : start + PREFILL_CHUNK])

    prefill_time = median_milliseconds(
        prefill, max(10, 9000 // context) if device == "gpu" else max(2, 1000 // context)
    )
    logits = conversation.feed(prompt[:, :1]).astype(np.float32)
    token_time = median_milliseconds(lambda: conversation.feed(prompt[:, :1]), steps)
    return prefill_time, token_time, peers.device_megabytes(), logits


def replayed_milliseconds(path: Path, llama: Llama, context: int) -> float:
    """Return the time for a token in the CUDA provider's graph mode, which wants a mask of fixed size."""
    name, options = peers.their_provider("gpu")
    conversation = Conversation(
        peers.open_session(path, (name, options | {"enable_cuda_graph": "1"})), "gpu", context + 1, llama.head_size
    )
    arrays = {"input_ids": np.ones((1, 1), np.int64), "attention_mask": np.ones((1, context + 1), np.int64)}
    bound = {key: ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for key, array in arrays.items()}
    for key, value in bound.items():
        conversation.binding.bind_ortvalue_input(key, value)
    logits = ort.OrtValue.ortvalue_from_shape_and_type([1, 1, llama.vocabulary], conversation.logits.dtype, "cuda", 0)
    conversation.binding.bind_ortvalue_output("logits", logits)

    def step() -> None:
        for key, value in bound.items():
            value.update_inplace(arrays[key])
        conversation.session.run_with_iobinding(conversation.binding)
        logits.numpy()

    return median_milliseconds(step, 40)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["135m:int4"], help=f"SIZE:PRECISION, with {', '.join(SIZES)}")
    parser.add_argument("--device", choices=("cpu", "gpu"), default=peers.default_device())
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 4096])
    parser.add_argument("--graph", action="store_true", help="also time the CUDA provider's graph mode")
    arguments = parser.parse_args()
    columns = ("prefill mlx", "ort", "token mlx", "ort", "error", "mlx MB", "ort graph")[: 6 + arguments.graph]
    print(f"{'ms':16}" + "".join(f"{column:>12}" for column in columns))
    for case in arguments.cases:
        size, precision = case.split(":")
        path, device = written(size, precision, arguments.device), arguments.device
        session, idle = our_session(path, device), peers.device_megabytes()
        results = [measure(session, SIZES[size], device, context) for context in arguments.contexts]
        session = peers.open_session(path, peers.their_provider(device))
        for context, (*ours, megabytes, actual) in zip(arguments.contexts, results, strict=True):
            *theirs, _, expected = measure(session, SIZES[size], device, context)
            row = [*np.transpose([ours, theirs]).flat, np.abs(actual - expected).max() / np.abs(expected).max()]
            row.append(megabytes - idle)
            row += [replayed_milliseconds(path, SIZES[size], context)] if arguments.graph else []
            print(f"{case:10}{context:6}" + "".join(f"{figure:12.4g}" for figure in row), flush=True)
        del session


if __name__ == "__main__":
    main()
