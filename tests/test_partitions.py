"""Nodes that the provider declines go to the CPU provider, with a reason, and the rest stay with us."""

import onnxruntime as ort
from onnx import TensorProto, helper

from harness import Graph, Random, assert_close, cpu_session, given, partitions, session


def through_strings(g, x):
    return g.Cast(g.Cast(x, to=TensorProto.STRING), to=TensorProto.FLOAT)


def placed(g, output, backend):
    model = g.model(output)
    ours = session(model, backend, whole=False)
    assert_close(ours.run(None, g.feeds())[0], cpu_session(model).run(None, g.feeds())[0])
    return sorted(sorted(node.op_type for node in part.get_nodes()) for part in partitions(ours))


def test_a_path_around_a_declined_node_makes_no_cycle(backend, capfd):
    g = Graph()
    x = g.Neg(Random((3, 4)))
    ort.set_default_logger_severity(1)
    try:
        assert placed(g, g.Mul(through_strings(g, x), x), backend) == [["Mul"], ["Neg"]]
    finally:
        ort.set_default_logger_severity(2)
    assert "declines Cast node 'Cast_1': an input or output has the unsupported type string" in capfd.readouterr().err


def test_values_read_by_a_subgraph_are_kept_and_ordered(backend):
    g = Graph()
    x = g.Neg(Random((3, 4)))

    def branch(op):
        nodes = [
            helper.make_node("Cast", [x], [f"{op}_text"], to=TensorProto.STRING),
            helper.make_node("Cast", [f"{op}_text"], [f"{op}_number"], to=TensorProto.FLOAT),
            helper.make_node(op, [f"{op}_number"], [op]),
        ]
        return helper.make_graph(nodes, op, [], [helper.make_tensor_value_info(op, TensorProto.FLOAT, None)])

    chosen = g.If(given(True, bool), then_branch=branch("Abs"), else_branch=branch("Sign"))
    groups = placed(g, g.Mul(chosen, x), backend)
    assert ["Neg"] in groups
    assert ["Mul"] in groups
