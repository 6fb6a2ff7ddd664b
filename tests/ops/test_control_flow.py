import json

import numpy as np
import onnx.parser
import pytest

from harness import RUNS, assert_close, cpu_session, f32, f64, session, weight


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)


def agrees(text, backend, *all_feeds):
    model = parsed(text)
    ours, theirs = session(model, backend), cpu_session(model)
    for feeds in all_feeds * RUNS:
        for actual, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert_close(actual, expected, roundings=4)


def test_if_runs_only_the_taken_branch(backend):
    agrees(
        """g (float[] x, int64[] at) => (float[] y) <float zero = {0}, float[3] table = {1, 2, 3}> {
          sum = ReduceSum <keepdims = 0> (x)
          positive = Greater(sum, zero)
          chosen = If(positive) <
            then_branch = a () => (float[] r) { r = Gather(table, at) },
            else_branch = b () => (float[] r) { r = Concat <axis = 0> (x, x) }>
          y = Neg(chosen)
        }""",
        backend,
        {"x": np.array([1, 2], f32), "at": np.array([2])},
        {"x": np.array([1, -2], f32), "at": np.array([99])},
    )


def test_convolution_inside_a_branch_equals_the_one_outside(backend):
    model = parsed("""g (float[] x, float[] w, bool c) => (float[] inside, float[] outside) {
      inside = If(c) <
        then_branch = a () => (float[] r) { s = Conv <pads = [1, 1]> (x, w) r = Add(s, x) },
        else_branch = b () => (float[] r) { r = Identity(x) }>
      t = Conv <pads = [1, 1]> (x, w)
      outside = Add(t, x)
    }""")
    feeds = {"x": weight((1, 4, 9)), "w": weight((4, 4, 3)), "c": np.array(True)}
    np.testing.assert_array_equal(*session(model, backend).run(None, feeds))


COUNTING = """g (double[] x, int64 limit) => (double[] y, int64[] trips)
<double one = {1}, double ten = {10}, bool yes = {1}> {
  y, trips = Loop(limit, yes, x) <body = b (int64 i, bool c, double[] v) => (bool more, double[] next, int64 trip) {
    next = Add(v, one)
    sum = ReduceSum <keepdims = 0> (next)
    more = Less(sum, ten)
    trip = Identity(i)
  }>
}"""


@pytest.mark.parametrize(("limit", "trips"), [(99, 3), (2, 2), (0, 0)])
def test_loop_ends_by_condition_or_count(limit, trips, backend):
    y, numbers = session(parsed(COUNTING), backend).run(None, {"x": np.array([2.2, 3.3]), "limit": np.array(limit)})
    assert_close(y, np.array([2.2, 3.3]) + trips)
    np.testing.assert_array_equal(numbers, np.arange(trips), strict=True)


def test_endless_loop_is_an_error(backend):
    ours = session(parsed(COUNTING), backend | {"max_loop_trips": "50"})
    with pytest.raises(Exception, match=r"Loop node 'y'.*50 trips.*max_loop_trips"):
        ours.run(None, {"x": np.array([-1e9], f64), "limit": np.array(2**62)})


def test_many_trips(tuned):
    y, _ = session(parsed(COUNTING), tuned).run(None, {"x": np.array([-99_990], f64), "limit": np.array(2**62)})
    assert y == 10


def test_nested_loops_carry_sequences_and_growing_values(backend):
    agrees(
        """g (float[] x, int64 n) => (float[] joined, float[] grown) <int64 two = {2}, bool yes = {1}> {
          empty = SequenceEmpty()
          all, grown = Loop(n, yes, empty, x) <
            body = outer (int64 i, bool c, seq(float[]) s, float[] v) => (bool d, seq(float[]) t, float[] w) {
            d = Identity(c)
            w = Loop(two, yes, v) <body = inner (int64 j, bool e, float[] p) => (bool f, float[] q) {
              f = Identity(e)
              m = Neg(p)
              q = Concat <axis = 0> (m, x)
            }>
            t = SequenceInsert(s, w)
          }>
          joined = ConcatFromSequence <axis = 0> (all)
        }""",
        backend,
        *({"x": weight((2,)), "n": np.array(n)} for n in (1, 3)),
    )


SCAN = """g (float[] s, float[] a, float[] b) => (float[] last, float[] all) {
  last, all = Scan <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
                    scan_output_axes = [1], scan_output_directions = [1],
    body = step (float[2] state, float[2] p, float[2] q) => (float[2] next, float[2] out) {
      m = Mul(state, p)
      next = Add(m, q)
      out = Neg(next)
    }> (s, a, b)
}"""


def test_scan(backend):
    def feeds(first, second):
        return {"s": weight((2,)), "a": weight((2, first)), "b": weight((second, 2))}

    agrees(SCAN, backend, feeds(4, 4), feeds(1, 1))
    ours = session(parsed(SCAN), backend)
    assert [x.shape for x in ours.run(None, feeds(0, 0))] == [(2,), (2, 0)]
    with pytest.raises(Exception, match=r"Scan node.*unequal lengths 4 and 3"):
        ours.run(None, feeds(4, 3))


def test_sequences_inside_a_partition_and_leaving_it(backend):
    body = """<int64 at = {-2}> {
      n = Neg(x) s = SplitToSequence <axis = 1, keepdims = 0> (n) t = SequenceErase(s) y = SequenceAt(t, at) }"""
    feeds = {"x": weight((2, 4))}
    agrees("g (float[] x) => (float[] y)" + body, backend, feeds)
    y, rest = session(parsed("g (float[] x) => (float[] y, seq(float[]) t)" + body), backend, whole=False).run(
        None, feeds
    )
    np.testing.assert_array_equal(rest, -feeds["x"].T[:3])
    np.testing.assert_array_equal(y, rest[1])


COUNTED = """g (float[] x, float[] w, int64[] rows, int64 n) => (float[] y, float[] all) <bool yes = {1}> {
  y, all = Loop(n, yes, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] next, float[] out) {
    d = Identity(c)
    row = Gather(rows, i)
    bias = Gather(w, row)
    product = MatMul(v, w)
    sum = Add(product, bias)
    next = Tanh(sum)
    out = Neg(v)
  }>
}"""


def counted_feeds(trips, rows=9):
    return {"x": weight((2, 4)), "w": weight((4, 4)) / 2, "rows": np.arange(rows) % 4, "n": np.array(trips)}


def test_a_counted_loop(backend):
    agrees(COUNTED, backend, *map(counted_feeds, (1, 2, 9)))
    with pytest.raises(Exception, match=r"Gather node 'row'.*index 9 "):
        session(parsed(COUNTED), backend).run(None, counted_feeds(10))


def test_a_counted_loop_is_one_plan_and_one_trip_to_the_device(tuned, tmp_path):
    model, feeds = parsed(COUNTED), counted_feeds(100_000, 100_000)
    results = session(model, tuned | {"trace": str(tmp_path / "t")}).run(None, feeds)
    assert_close(results[1], cpu_session(model).run(None, feeds)[1], roundings=20)
    assert len(json.loads((tmp_path / "t").read_text())) < 30
