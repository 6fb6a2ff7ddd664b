"""Seeded graphs of many nodes. Run this file for a long comparison: random_graphs.py FIRST COUNT."""

import sys
from dataclasses import dataclass, replace

import numpy as np
import onnx.parser

import harness
import onnxruntime_ep_mlx
from harness import Given, Graph, cpu_session, f32, session


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    # A few bits hold each element exactly, so that every provider compares and rounds it alike.
    is_exact: bool = False


def body(text):
    return onnx.parser.parse_graph(text)


class Generator:
    """Each method that is named in STEPS extends the graph from a float tensor whose values are of modest size."""

    def __init__(self, seed):
        self.rng, self.g, self.tensors, self.is_whole = np.random.default_rng(seed), Graph(), [], True
        self.new([self.size() for _ in range(self.below(5))], is_input=True)
        read = set()
        for _ in range(2 + self.below(10)):
            x = self.tensors[-1] if self.chance(0.7) else self.any(self.tensors)
            result = getattr(self, self.any(STEPS))(x)
            if result and np.prod(result.shape) <= 20_000:
                self.tensors.append(result)
                read.add(x.name)
        made = [x.name for x in self.tensors if x.name not in self.g.inputs] or [self.g.Neg(self.tensors[0].name)]
        inner = [node.output[0] for node in self.g.nodes if node.op_type in FLOAT_RESULTS and self.chance(0.04)]
        self.model = self.g.model(*dict.fromkeys([*(name for name in made if name not in read), *inner]))

    def below(self, count):
        return int(self.rng.integers(count))

    def chance(self, odds):
        return self.rng.random() < odds

    def any(self, choices):
        return choices[self.below(len(choices))]

    def size(self):
        return self.any([1, 1, 2, 3, 3, 4, 5, 8, 8, 17])

    def new(self, shape, is_input=None, gain=1.0):
        values = np.asarray(self.rng.integers(-8, 9, shape) / 4 * gain, f32)
        if not (self.chance(0.3) if is_input is None else is_input):
            return Tensor(self.g.value(values), tuple(shape), gain == 1)
        self.tensors.append(Tensor(self.g.value(Given(values)), tuple(shape), gain == 1))
        return self.tensors[-1]

    def partner(self, x):
        """A tensor that broadcasts to the shape of x."""
        alike = [other for other in self.tensors if other.shape == x.shape]
        if alike and self.chance(0.5):
            return self.any(alike)
        return self.new([size if self.chance(0.7) else 1 for size in x.shape[self.below(len(x.shape) + 1) :]])

    def near(self, value):
        """A pattern's constant, or now and then a near miss."""
        return float(value * (1.05 if self.chance(0.1) else 1))

    def with_axis(self, x):
        if not x.shape:
            x = replace(x, name=self.g.Unsqueeze(x.name, [0]), shape=(1,))
        return x, self.below(len(x.shape))

    def resized(self, x, name, axis, size):
        return replace(x, name=name, shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))

    def unary(self, x):
        op = self.any(["Neg", "Abs", "Relu", "Identity", "Tanh", "Sigmoid", "Erf", "Softsign", "HardSwish", "Elu"])
        return Tensor(getattr(self.g, op)(x.name), x.shape, x.is_exact and op in ("Neg", "Abs", "Relu", "Identity"))

    def binary(self, x):
        op, y = self.any(["Add", "Add", "Sub", "Mul", "Max", "Min"]), self.partner(x)
        names = [x.name, self.g.Tanh(y.name) if op == "Mul" else y.name][:: self.any([1, -1])]
        return Tensor(getattr(self.g, op)(*names), x.shape, x.is_exact and y.is_exact and op != "Mul")

    def select(self, x):
        if not x.is_exact:
            return None
        g, y = self.g, self.partner(x)
        whole = g.Cast(g.Mod(g.Cast(x.name, to=self.any([6, 7])), g.Cast([3][0], to=g.nodes[-1].attribute[0].i)), to=1)
        return Tensor(g.Where(g.Greater(x.name, 0.5), whole, y.name), x.shape, y.is_exact)

    def transpose(self, x):
        x, _ = self.with_axis(x)
        order = self.rng.permutation(len(x.shape)).tolist()
        return replace(x, name=self.g.Transpose(x.name, perm=order), shape=tuple(x.shape[axis] for axis in order))

    def slice(self, x):
        x, axis = self.with_axis(x)
        start, step = self.below(x.shape[axis]), self.any([1, 1, 2, -1, -2])
        name = self.g.Slice(x.name, [start], [99_999 * step], [axis], [step])
        return self.resized(x, name, axis, len(range(x.shape[axis])[start::step]))

    def reshape(self, x):
        x, axis = self.with_axis(x)
        kept = self.g.Shape(x.name, end=axis)
        rest = int(np.prod(x.shape[axis:]))
        inner = self.any([size for size in range(1, 9) if rest % size == 0][: 9 if len(x.shape) < 5 else 1])
        tail = [inner] * (inner > 1)
        name = self.g.Reshape(x.name, self.g.Concat(kept, [-1, *tail], axis=0))
        return replace(x, name=name, shape=(*x.shape[:axis], rest // inner, *tail))

    def expand(self, x):
        shape = (self.size(),) * (len(x.shape) < 4) + tuple(self.size() if size == 1 else size for size in x.shape)
        return replace(x, name=self.g.Expand(x.name, list(shape)), shape=shape)

    def concat(self, x):
        x, axis = self.with_axis(x)
        y = x if self.chance(0.3) else self.new(self.resized(x, "", axis, self.size()).shape)
        return self.resized(x, self.g.Concat(x.name, y.name, axis=axis), axis, x.shape[axis] + y.shape[axis])

    def split(self, x):
        x, axis = self.with_axis(x)
        if x.shape[axis] < 2:
            return None
        sizes = [1, x.shape[axis] - 1]
        parts = [
            self.resized(x, *pair)
            for pair in zip(self.g.Split(x.name, sizes, axis=axis, outputs=2), [axis] * 2, sizes, strict=True)
        ]
        self.tensors.append(parts[0])
        return parts[1]

    def pad(self, x):
        x, axis = self.with_axis(x)
        name = self.g.Pad(x.name, [1, 2], None, [axis], mode=self.any(["constant", "edge"]))
        return self.resized(x, name, axis, x.shape[axis] + 3)

    def gather(self, x):
        x, axis = self.with_axis(x)
        indices = self.rng.integers(-x.shape[axis], x.shape[axis], self.size())
        return self.resized(
            x, self.g.Gather(x.name, Given(indices) if self.chance(0.5) else indices, axis=axis), axis, len(indices)
        )

    def scatter(self, x):
        x, _ = self.with_axis(x)
        reduction = self.any(["none", "add", "max"])
        name = self.g.ScatterND(x.name, [[x.shape[0] - 1]], self.new((1, *x.shape[1:])).name, reduction=reduction)
        return replace(x, name=name)

    def reduce(self, x):
        x, _ = self.with_axis(x)
        op = self.any(["ReduceMean", "ReduceMax", "ReduceMin"])
        axes = sorted({self.below(len(x.shape)) for _ in range(2)})
        keeps = self.chance(0.5)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keeps or axis not in axes)
        return Tensor(getattr(self.g, op)(x.name, axes, keepdims=int(keeps)), shape, x.is_exact and op != "ReduceMean")

    def along_axis(self, x):
        x, axis = self.with_axis(x)
        if self.chance(0.3):
            return Tensor(self.g.Div(self.g.CumSum(x.name, axis, reverse=self.below(2)), float(x.shape[axis])), x.shape)
        return Tensor(getattr(self.g, self.any(["Softmax", "LogSoftmax"]))(x.name, axis=axis), x.shape)

    def top(self, x):
        x, axis = self.with_axis(x)
        count = 1 + self.below(x.shape[axis])
        return self.resized(x, self.g.TopK(x.name, [count], axis=axis, outputs=2)[0], axis, count)

    def linear(self, x):
        x, _ = self.with_axis(x)
        if x.shape[-1] > 300:
            return None
        for _ in range(self.any([1, 1, 3])):
            columns = self.any([x.shape[-1], self.size()])
            y = Tensor(
                self.g.MatMul(x.name, self.new((x.shape[-1], columns), gain=0.7 / x.shape[-1] ** 0.5).name),
                (*x.shape[:-1], columns),
            )
            if self.chance(0.2):
                y = replace(y, name=self.g.Mul(y.name, 0.5))
            for _ in range(self.below(3)):
                y = replace(y, name=self.g.Add(y.name, self.partner(y).name))
            self.tensors.append(self.activation(y) if self.chance(0.4) else y)
        return self.tensors.pop()

    def activation(self, x):
        g, v = self.g, x.name
        other = self.partner(x).name if self.chance(0.1) else v
        forms = [
            lambda: g.Mul(g.Mul(v, g.Add(g.Erf(g.Div(other, self.near(2**0.5))), self.near(1))), self.near(0.5)),
            lambda: g.Mul(
                g.Mul(v, 0.5),
                g.Add(
                    g.Tanh(g.Mul(g.Add(other, g.Mul(g.Pow(v, 3.0), self.near(0.044715))), self.near(0.7978846))), 1.0
                ),
            ),
            lambda: g.Mul(v, g.Sigmoid(other)),
            lambda: g.Mul(v, g.HardSigmoid(other, alpha=self.near(1 / 6))),
            lambda: g.Clip(v, 0.0, self.near(6)),
            lambda: g.Relu(v),
        ]
        return Tensor(self.any(forms)(), x.shape)

    def norm(self, x):
        x, axis = self.with_axis(x)
        g, v = self.g, x.name
        axes = [[axis if self.chance(0.15) else -1] for _ in range(2)]
        if self.chance(0.6):
            v = g.Sub(v, g.ReduceMean(v, axes[0]))
        y = g.Div(v, g.Sqrt(g.Add(g.ReduceMean(g.Pow(v, 2.0) if self.chance(0.5) else g.Mul(v, v), axes[1]), 0.25)))
        return Tensor(g.Add(g.Mul(y, g.Tanh(self.partner(x).name)), self.partner(x).name), x.shape)

    def attention(self, x):
        if len(x.shape) < 2 or max(x.shape) > 100:
            return None
        g, rank = self.g, len(x.shape)
        keys = x if self.chance(0.4) else self.new((*x.shape[:-2], self.size(), x.shape[-1]))
        scores = g.MatMul(g.Tanh(x.name), g.Transpose(g.Tanh(keys.name), perm=[*range(rank - 2), rank - 1, rank - 2]))
        scores = Tensor(g.Div(scores, 4.0), (*x.shape[:-1], keys.shape[-2]))
        masked = g.Add(scores.name, self.partner(scores).name) if self.chance(0.5) else scores.name
        return Tensor(g.MatMul(g.Softmax(masked, axis=-2 if self.chance(0.1) else -1), keys.name), x.shape)

    def window(self, x):
        if not 3 <= len(x.shape) <= 4 or x.shape[1] > 40:
            return None
        rank, stride, taps = len(x.shape) - 2, self.any([1, 1, 2]), self.any([1, 3])
        window = {"kernel_shape": [taps] * rank, "pads": [taps // 2] * 2 * rank, "strides": [stride] * rank}
        spatial = tuple(-(-size // stride) for size in x.shape[2:])
        if self.chance(0.3):
            return Tensor(
                getattr(self.g, self.any(["MaxPool", "AveragePool"]))(x.name, **window), (*x.shape[:2], *spatial)
            )
        groups = self.any([1, x.shape[1]])
        channels = self.any([x.shape[1], groups * self.any([1, 2, 3])])
        weights = self.new((channels, x.shape[1] // groups, *[taps] * rank), gain=0.15)
        y = Tensor(self.g.Conv(x.name, weights.name, group=groups, **window), (x.shape[0], channels, *spatial))
        return replace(y, name=self.g.Add(y.name, self.partner(y).name))

    def branch(self, x):
        y, tag = self.partner(x), len(self.g.nodes)
        branches = {
            f"{side}_branch": body(f"{side} () => (float[] {side}{tag}) {{ {side}{tag} = {op}({x.name}, {y.name}) }}")
            for side, op in (("then", "Sub"), ("else", "Max"))
        }
        return Tensor(self.g.If(Given(np.array(self.chance(0.5))), **branches), x.shape, x.is_exact and y.is_exact)

    def loop(self, x):
        y, n, trips = self.partner(x), len(self.g.nodes), 1 + self.below(3)
        goes_on = f"Identity(c{n})" if self.chance(0.6) else f"Equal(i{n}, i{n})"
        text = f"""b (int64 i{n}, bool c{n}, float[] s{n}) => (bool d{n}, float[] t{n}, float[] u{n}) {{
          d{n} = {goes_on} a{n} = Add(s{n}, {y.name}) t{n} = Tanh(a{n}) u{n} = Neg(s{n}) }}"""
        last, stacked = self.g.Loop(trips, True, x.name, body=body(text), outputs=2)
        return Tensor(stacked, (trips, *x.shape)) if len(x.shape) < 4 and self.chance(0.5) else Tensor(last, x.shape)

    def by_data(self, x):
        x, axis = self.with_axis(x)
        kept = self.rng.random(x.shape[axis]) < 0.6
        kept[0] = True
        return self.resized(x, self.g.Compress(x.name, Given(kept), axis=axis), axis, int(kept.sum()))

    def foreign(self, x):
        """Strings are left to the next provider."""
        if not x.is_exact:
            return None
        self.is_whole = False
        return replace(x, name=self.g.Cast(self.g.Cast(x.name, to=8), to=1))


STEPS = """unary binary binary select transpose transpose slice reshape expand concat split pad gather scatter reduce
along_axis top linear linear activation norm attention window window branch loop by_data foreign""".split()
FLOAT_RESULTS = {"MatMul", "Conv", "Softmax", "Erf", "Sigmoid", "Sqrt", "Tanh", "Add", "Div", "ReduceMean"}


def compare(seed, backends):
    generator = Generator(seed)
    feeds = generator.g.feeds()
    expected = cpu_session(generator.model).run(None, feeds)
    for backend in backends:
        ours = session(generator.model, backend, whole=generator.is_whole)
        for _ in range(harness.RUNS if backend["device"] == "gpu" else 1):
            for actual, wanted in zip(ours.run(None, feeds), expected, strict=True):
                tolerance = 2e-4 * max(1, np.abs(wanted).max())
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, strict=True, err_msg=f"seed {seed}")


if __name__ == "__main__":
    onnxruntime_ep_mlx.register_execution_provider_library()
    first, count = map(int, sys.argv[1:])
    failures = 0
    for seed in range(first, first + count):
        try:
            compare(seed, harness.BACKENDS.values())
        except Exception as error:
            failures += 1
            print(seed, " ".join(str(error).split())[:300], flush=True)
    sys.exit(f"{failures} of {count} graphs failed" if failures else 0)
