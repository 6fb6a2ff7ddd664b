"""Decoders that append to their pasts, in many spellings: one plan for all steps, or else the right result anyway."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from harness import (
    HAS_GPU,
    Graph,
    Random,
    assert_close,
    f16,
    f32,
    f64,
    i64,
    planned,
    reference,
    session,
    weight,
    with_gpu_memory,
)

LAYERS, HEADS, SIZE, VOCABULARY = 3, 4, 8, 11
WIDTH = HEADS * SIZE


def dimension(g, x, axis):
    return g.Gather(g.Shape(x), [axis])


@dataclass(frozen=True)
class Decoder:
    """Each `attend_` method takes the queries, the new keys and values, their pasts and the mask."""

    attend: str = "spelled"
    dtype: np.dtype = f32
    cache_heads: int = HEADS
    masks: tuple = ("padding",)  # For the layers in turn.
    has_positions: bool = False
    scales: tuple = (0.3,)
    spoil: object = None  # Given the graph, the layer and the keys, changes those that it attends to.

    def number(self, value):
        return np.array(value, self.dtype)

    def mask(self, g, kind, kept, own, keys):
        if kind == "none":
            return None
        distances = g.Sub(g.Unsqueeze(own, [1]), keys)
        seen = g.GreaterOrEqual(distances, 0)
        if kind == "window":
            seen = g.And(seen, g.Less(distances, 9))
        if kind != "causal":
            seen = g.And(seen, g.Unsqueeze(g.Cast(kept, to=9), [1, 2]))
        bias = self.number(0)
        if kind == "slopes":
            bias = g.Mul(g.CastLike(distances, bias), weight((HEADS, 1, 1), self.dtype, -0.1, 0))
        return g.Where(seen, bias, self.number(-np.inf))

    def repeated(self, g, x):
        if self.cache_heads in (1, HEADS):
            return x
        spread = g.Expand(g.Unsqueeze(x, [2]), [1, 1, HEADS // self.cache_heads, 1, 1])
        return g.Reshape(spread, g.Concat(dimension(g, x, 0), [HEADS], dimension(g, x, 2), [SIZE], axis=0))

    def attend_spelled(self, g, layer, queries, new, pasts, mask, transpose=None):
        presents = [g.Concat(past, rows, axis=-2) for past, rows in zip(pasts, new, strict=True)]
        keys, values = (self.repeated(g, x) for x in presents)
        keys = self.spoil(g, layer, keys) if self.spoil else keys
        turned = transpose(keys) if transpose else g.Transpose(keys, perm=[0, 1, 3, 2])
        scale = self.number(self.scales[layer % len(self.scales)])
        scores = g.MatMul(g.Mul(queries, self.number(0.9)), g.Mul(turned, scale))
        if mask:
            scores = g.Add(scores, g.Slice(mask, [0], dimension(g, presents[0], 2), [-1]))
        weights = g.Softmax(scores)
        return g.MatMul(g.Where(g.IsNaN(weights), self.number(0), weights), values), presents

    def attend_dynamo(self, g, *arguments):
        def transpose(keys):
            length = dimension(g, keys, 2)
            turned = g.Transpose(g.Reshape(keys, g.Concat([-1], length, [SIZE], axis=0)), perm=[0, 2, 1])
            return g.Reshape(turned, g.Concat([-1, HEADS, SIZE], length, axis=0))

        return self.attend_spelled(g, *arguments, transpose)

    def attend_operator(self, g, _, queries, new, pasts, mask):
        result, *presents = g.Attention(queries, *new, mask and g.Expand(mask, [1] * 4), *pasts, outputs=3, scale=0.25)
        return result, presents

    def attend_joined(self, g, _, queries, new, pasts, mask):
        presents = [g.Concat(past, rows, axis=2) for past, rows in zip(pasts, new, strict=True)]
        return g.Attention(queries, *presents, mask), presents

    def attend_microsoft(self, g, layer, queries, new, pasts, mask):
        flat = [g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1]) for x in (queries, *new)]
        bias = weight((3 * WIDTH,), self.dtype) / (layer + 1)
        settings = {"num_heads": HEADS, "unidirectional": 1, "domain": "com.microsoft"}
        result, *presents = g.MultiHeadAttention(*flat, bias, g.Cast("v1", to=6), None, *pasts, outputs=3, **settings)
        return g.Transpose(g.Reshape(result, [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3]), presents

    def model(self):
        g = Graph(23)
        ids, kept = g.value(Random((1, 1), i64)), g.value(Random((1, 1), i64))
        pasts = [[g.value(Random((), self.dtype)) for _ in range(2)] for _ in range(LAYERS)]
        x = g.Gather(weight((VOCABULARY, WIDTH), self.dtype), ids)
        start = g.Squeeze(dimension(g, pasts[0][0], 2))
        total = g.Add(start, g.Squeeze(dimension(g, x, 1)))
        own, keys = g.Range(start, total, 1), g.Range(0, total, 1)
        if self.has_positions:
            x = g.Add(x, g.Gather(weight((1100, WIDTH), self.dtype), own))
        masks = [self.mask(g, kind, kept, own, keys) for kind in self.masks]
        outputs = []
        for layer in range(LAYERS):
            heads = []
            for which, count in enumerate((HEADS, self.cache_heads, self.cache_heads)):
                factor = np.roll(weight((WIDTH, count * SIZE), self.dtype, -0.2, 0.2), 3 * layer + which)
                heads.append(g.Transpose(g.Reshape(g.MatMul(x, factor), [0, 0, count, SIZE]), perm=[0, 2, 1, 3]))
            attend = getattr(self, f"attend_{self.attend}")
            y, presents = attend(g, layer, heads[0], heads[1:], pasts[layer], masks[layer % len(masks)])
            x = g.Add(x, g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]))
            outputs += presents
        return g.model(x, *outputs)

    def feeds(self, batch, before, added):
        """The second sequence is padded on the left."""
        rng = np.random.default_rng([batch, before, added])
        mask = np.ones((batch, before + added), i64)
        mask[1:2, : before // 2] = 0
        shape = batch, self.cache_heads, before, SIZE
        pasts = [Random(shape, self.dtype, -1, 1).draw(rng) for _ in range(2 * LAYERS)]
        return {f"v{i}": x for i, x in enumerate([rng.integers(0, VOCABULARY, (batch, added)), mask, *pasts])}


def assert_matches(ours, theirs, feeds):
    for actual, expected in zip(ours.run(None, feeds), theirs(feeds), strict=True):
        assert_close(actual, expected, roundings=8)


def plans(decoder, backend, folder, steps):
    """Checks each step, and returns the operations of each plan that has a product."""
    model = decoder.model()
    ours, theirs = session(model, backend | {"trace": str(folder / "trace")}), reference(model)
    for step in steps:
        assert_matches(ours, theirs, decoder.feeds(*step))
    return [operations for operations in planned(folder / "trace") if "Product" in " ".join(operations)]


GROUPED = Decoder(cache_heads=2)
SERVED = {
    "spelled": Decoder(),
    "half": Decoder(dtype=f16),
    "grouped": GROUPED,
    "grouped half with slopes": replace(GROUPED, dtype=f16, masks=("slopes",)),
    "one cached head": Decoder(cache_heads=1),
    "no mask": Decoder(masks=("none",)),
    "two kinds of layer": Decoder(masks=("window", "slopes")),
    "positions from the past": Decoder(has_positions=True),
    "dynamo": replace(GROUPED, attend="dynamo"),
    "operator": replace(GROUPED, attend="operator"),
    "operator in half": Decoder("operator", f16),
    "operator after Concat": replace(GROUPED, attend="joined"),
    "MultiHeadAttention": Decoder("microsoft"),
}


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize(("batch", "added"), [(1, 1), (3, 1), (2, 3)])
def test_all_lengths_share_one_plan(name, batch, added, tuned, tmp_path):
    steps = [(batch, before, added) for before in (1, 2, 3, 4, 5, 6, 17, 300, 5, 1024 - added)]
    [operations] = plans(SERVED[name], tuned, tmp_path, steps)
    assert f"{LAYERS} CachedAttention" in operations


@pytest.mark.parametrize("dtype", [f32, f16])
def test_prompts_and_longer_masks_get_plans_of_their_own(dtype, tuned, tmp_path):
    steps = [(2, 0, 5), (2, 5, 1), (2, 6, 20), (2, 1023, 1), (2, 1024, 1), (2, 2047, 1), (2, 7, 1)]
    made = plans(replace(GROUPED, dtype=dtype), tuned, tmp_path, steps)
    assert [f"{LAYERS} CachedAttention" in operations for operations in made] == [False, True, False, True]


def by_length(g, _, keys):
    return g.Mul(keys, g.Log(g.Cast(dimension(g, keys, 2), to=1)))


def tiled_heads(g, _, keys):
    spread = g.Expand(g.Unsqueeze(g.Slice(keys, [0], [2], [1]), [1]), [1, 2, 1, 1, 1])
    return g.Reshape(spread, g.Shape(keys))


def reversed_from_eight_on(g, _, keys):
    is_long = g.GreaterOrEqual(dimension(g, keys, 2), 8)
    return g.Slice(keys, *(g.Where(is_long, [a], [b]) for a, b in ((-1, 0), (-99, 99), (2, 2), (-1, 1))))


NEAR_MISSES = {
    "a scale for each layer": Decoder(scales=(0.3, 0.2)),
    "a scale that follows the length": Decoder(spoil=by_length),
    "heads in another order": Decoder(spoil=tiled_heads),
    "a change at some length": Decoder(spoil=reversed_from_eight_on),
    "one odd layer": Decoder(spoil=lambda g, layer, keys: g.Relu(keys) if layer == 1 else keys),
    "reshaped matrices": Decoder(
        spoil=lambda g, _, keys: g.Reshape(g.Transpose(keys, perm=[0, 1, 3, 2]), g.Shape(keys))
    ),
    "double precision": Decoder("operator", f64),
    "a mask that starts to matter": Decoder(masks=("causal",)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name, tuned, tmp_path):
    plans(NEAR_MISSES[name], tuned, tmp_path, [(2, before, 1 + before // 10) for before in (*range(1, 12), 3)])


def rewired(model, rng):
    """Reads, shows or changes a few values, with something from anywhere before them."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    floats = {x.name for x in (*graph.input, *graph.value_info, *graph.output) if x.type.tensor_type.elem_type == 1}
    earlier = [x.name for x in graph.input if x.name in floats]
    g = Graph(23)
    g.initializers = list(graph.initializer)
    g.inputs = {x.name: Random((), f32 if x.name in floats else i64) for x in graph.input}
    outputs = [x.name for x in graph.output]
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name not in floats or rng.random() > 3 / len(graph.node):
                continue
            other = str(rng.choice(earlier))
            match rng.integers(4):
                case 0:
                    outputs.append(g.Neg(name))
                case 1:
                    node.input[index] = g.Add(name, g.Sin(g.Cast(g.Size(other), to=1)))
                case 2:
                    node.input[index] = g.Add(name, g.ReduceMean(g.Tanh(other), keepdims=0))
                case 3:
                    outputs.append(g.Shape(name))
        node.name = f"n{len(g.nodes)}"
        g.nodes.append(node)
        earlier += [name for name in node.output if name in floats]
    return g.model(*outputs)


@given(st.sampled_from([name for name in SERVED if SERVED[name].dtype == f32]), st.integers(0, 2**32))
def test_any_rewiring(tuned, name, seed):
    model = rewired(
        onnx.compose.add_prefix(SERVED[name].model(), "_", rename_inputs=False, rename_initializers=False),
        np.random.default_rng(seed),
    )
    ours, theirs = session(model, tuned), reference(model)
    for before in (2, 3, 4, 5, 12):
        feeds = SERVED[name].feeds(2, before, 1)
        assume(all(np.isfinite(x).all() for x in theirs(feeds)))
        assert_matches(ours, theirs, feeds)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", ["grouped", "grouped half with slopes"])
def test_pasts_on_the_gpu(name, tuned):
    model = SERVED[name].model()
    ours, theirs = with_gpu_memory(model, tuned), reference(model)
    for before in range(250, 260):
        feeds, binding = SERVED[name].feeds(2, before, 1), ours.io_binding()
        for key, value in feeds.items():
            binding.bind_ortvalue_input(key, ort.OrtValue.ortvalue_from_numpy(value, "cuda", 0))
        for output in model.graph.output:
            binding.bind_output(output.name, "cuda")
        ours.run_with_iobinding(binding)
        for actual, expected in zip(binding.copy_outputs_to_cpu(), theirs(feeds), strict=True):
            assert_close(actual, expected, roundings=8)


@pytest.mark.parametrize("name", ["spelled", "half", "operator", "operator in half"])
def test_a_sequence_that_sees_no_key(name, tuned):
    model, feeds = SERVED[name].model(), SERVED[name].feeds(2, 300, 1)
    feeds["v1"][0] = 0
    ours = session(model, tuned)
    assert_matches(ours, reference(model), feeds)
    np.testing.assert_array_equal(
        ours.run(None, feeds)[0][0], weight((VOCABULARY, WIDTH), feeds["v2"].dtype)[feeds["v0"][0]]
    )


@pytest.mark.parametrize(
    ("name", "spoiled", "message"),
    [
        ("v0", lambda ids: ids + VOCABULARY, "Gather node"),
        ("v1", lambda mask: mask[:, 1:], "And node"),
        ("v5", lambda past: past[:, :, 1:], "MatMul node"),
    ],
)
def test_bad_input_names_its_node(name, spoiled, message, tuned):
    model, feeds = Decoder().model(), Decoder().feeds(2, 6, 1)
    ours = session(model, tuned)
    with pytest.raises(Exception, match=message):
        ours.run(None, feeds | {name: spoiled(feeds[name]).copy()})
    assert_matches(ours, reference(model), feeds)


@pytest.mark.parametrize("limit", [{}, {"cache_limit_bytes": "1"}])
def test_conversations_on_many_threads(limit, tuned):
    model = GROUPED.model()
    ours, theirs = session(model, tuned | limit), reference(model)

    def converse(number):
        for before in range(10 * number, 10 * number + 25):
            assert_matches(ours, theirs, GROUPED.feeds(1 + number % 3, before, 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(converse, range(6)))
