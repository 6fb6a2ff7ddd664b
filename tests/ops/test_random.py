import numpy as np
import pytest
from onnx import TensorProto

from harness import RUNS, Graph, Random, given, session

COUNT = 40_000
LOGITS = np.log([[0.1, 0.2, 0.7]])

# How to draw, and the mean and variance of the draws.
DRAWS = {
    "uniform": (lambda g, **a: g.RandomUniform(shape=[200, 200], low=1.0, high=4.0, **a), 2.5, 0.75),
    "normal": (lambda g, **a: g.RandomNormal(shape=[COUNT], mean=1.0, scale=2.0, dtype=TensorProto.DOUBLE, **a), 1, 4),
    "normal like": (lambda g, **a: g.RandomNormalLike(Random((200, 200)), **a), 0, 1),
    "bernoulli": (lambda g, **a: g.Bernoulli(given(np.full(COUNT, 0.3)), **a), 0.3, 0.21),
    "multinomial": (lambda g, **a: g.Multinomial(given(LOGITS), sample_size=COUNT, **a), 1.6, 0.44),
    "dropout": (lambda g, seed: g.Dropout(given(np.ones(COUNT)), 0.2, np.array(True), seed=int(seed)), 1, 0.25),
}


def runs(draw, backend, **attributes):
    g = Graph(22)
    ours = session(g.model(draw(g, **attributes)), backend)
    return np.stack([ours.run(None, g.feeds())[0].ravel() for _ in range(RUNS + 1)])


@pytest.mark.parametrize(("draw", "mean", "variance"), DRAWS.values(), ids=DRAWS)
def test_seeded_draws_are_new_in_each_run_and_repeat_in_each_session(draw, mean, variance, backend):
    values = runs(draw, backend, seed=3.0)
    np.testing.assert_array_equal(values, runs(draw, backend, seed=3.0))
    np.testing.assert_allclose(values.mean(1), mean, atol=5 * (variance / COUNT) ** 0.5)
    np.testing.assert_allclose(values.var(1), variance, rtol=0.05)
    shifted = np.concatenate([values, np.roll(values, 1, 1), runs(draw, backend, seed=4.0)])
    np.testing.assert_allclose(np.corrcoef(shifted), np.eye(len(shifted)), atol=5 / COUNT**0.5)


def test_unseeded_sessions_differ(backend):
    assert not np.array_equal(*(runs(DRAWS["uniform"][0], backend) for _ in range(2)))


def test_half_precision_stays_below_the_upper_bound(backend):
    g = Graph()
    ours = session(g.model(g.RandomUniform(shape=[100_000], dtype=TensorProto.FLOAT16)), backend)
    assert 0.999 < ours.run(None, {})[0].max() < 1


def test_warming_up_leaves_the_series_as_it_is(backend):
    g = Graph()
    model = g.model(g.RandomUniformLike(Random((2,)), seed=1.0))
    np.testing.assert_array_equal(
        *(session(model, backend | more).run(None, g.feeds()) for more in ({}, {"warm_up": "v0=2"}))
    )
