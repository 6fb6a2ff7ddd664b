"""Cuts parts out of a model, and changes its precision."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from .inputs import Feeds

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from graphs(body)


def names_read(nodes: Sequence[NodeProto]) -> set[str]:
    names = {name for node in nodes for name in node.input if name}
    for body in (body for node in nodes for body in _bodies(node)):
        names |= names_read(body.node) | {value.name for value in body.output}
    return names


def ancestry(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Return the last node and those of the others that it depends on."""
    kept, needed = [nodes[-1]], names_read(nodes[-1:])
    for node in reversed(nodes[:-1]):
        if needed.intersection(node.output):
            kept.append(node)
            needed |= names_read([node])
    return kept[::-1]


def part_of(model: ModelProto, nodes: Sequence[NodeProto], feeds: Feeds, outputs: Sequence[str]) -> ModelProto:
    """Return a model of `nodes`, with the weights that they read."""
    read = names_read(nodes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read and tensor.name not in feeds]
    graph = helper.make_graph(nodes, "part", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], weights)
    return helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4), functions=model.functions
    )


def has_type(model: ModelProto, *types: int) -> bool:
    graph = model.graph
    declared = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return not (declared | {tensor.data_type for tensor in graph.initializer}).isdisjoint(types)


def widened(model: ModelProto, folder: str) -> ModelProto:
    """Return the model with float32 for half precision."""
    wide = ModelProto()
    wide.CopyFrom(model)
    for graph in graphs(wide.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type in _HALVES:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor, folder).astype("f"), tensor.name))
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in _HALVES:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i in _HALVES:
                attribute.i = TensorProto.FLOAT
    return wide
