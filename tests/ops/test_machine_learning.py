import numpy as np
import pytest

from harness import Case, Random, given, i64, reference, session, table, weight

X = Random((6, 3))


def ml(op, *inputs, **rest):
    return Case(op, *inputs, domain="ai.onnx.ml", roundings=4, **rest)


def floats(count):
    return weight((count,)).tolist()


test_features = table(
    [
        ml("Scaler", X, offset=floats(3), scale=floats(3)),
        ml("Imputer", given([[1, np.nan], [np.nan, 2]]), imputed_value_floats=[7.0, 8.0], replaced_value_float=np.nan),
        ml("Imputer", Random((4, 2), i64), imputed_value_int64s=[9], replaced_value_int64=1),
        ml("OneHotEncoder", Random((5,), i64), cats_int64s=[2, -1, 0]),
        ml("OneHotEncoder", Random((5,), i64, 0, 1), cats_int64s=[1, 0], zeros=0),
        ml("FeatureVectorizer", X, X, inputdimensions=[2, 4]),
        ml("LabelEncoder", Random((9,), i64), keys_int64s=[1, -2], values_floats=[0.5, 4.0], default_float=7.0),
        *(ml("Normalizer", Random((6, 3), low=0), norm=norm) for norm in ("MAX", "L1", "L2")),
    ]
)

test_models = table(
    [ml("LinearRegressor", X, coefficients=floats(6), intercepts=floats(2), targets=2)]
    + [
        ml(
            "LinearClassifier",
            X,
            coefficients=floats(12),
            intercepts=floats(4),
            classlabels_ints=[5, 6, 7, 9],
            post_transform=name,
            outputs=2,
        )
        for name in ("NONE", "SOFTMAX", "LOGISTIC")
    ]
    + [
        ml(
            "SVMRegressor",
            X,
            kernel_type=kernel,
            kernel_params=[0.3, 0.5, 2.0],
            n_supports=4,
            support_vectors=floats(12),
            coefficients=floats(4),
            rho=[0.2],
        )
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ]
)


def support_vector_machine(classes, **rest):
    counts = [2, 3, 1, 2][:classes]
    sizes = {"support_vectors": 3 * sum(counts), "coefficients": (classes - 1) * sum(counts)}
    lists = {name: floats(size) for name, size in sizes.items()} | {"rho": floats(classes * (classes - 1) // 2)}
    kernel = {"kernel_type": "RBF", "kernel_params": [0.1, 0.0, 0.0], "vectors_per_class": counts}
    return ml("SVMClassifier", X, classlabels_ints=[4, 7, 8, 9][:classes], outputs=2, **lists, **kernel, **rest)


test_support_vector_classifiers = table(
    [
        support_vector_machine(2),
        support_vector_machine(4),
        support_vector_machine(3, post_transform="SOFTMAX"),
        ml(
            "SVMClassifier",
            X,
            classlabels_ints=[1, 2, 3],
            coefficients=floats(9),
            rho=[0.5],
            kernel_params=[0.0] * 3,
            outputs=2,
        ),
    ]
)


@pytest.mark.parametrize("classes", [2, 4])
def test_support_vector_probabilities(classes, backend):
    pairs = classes * (classes - 1) // 2
    case = support_vector_machine(classes, prob_a=[-2.0] * pairs, prob_b=floats(pairs))
    model, feeds = case.graph.model(*case.outputs), case.graph.feeds()
    (labels, chances), (their_labels, estimates) = session(model, backend).run(None, feeds), reference(model)(feeds)
    np.testing.assert_array_equal(labels, their_labels)
    # ONNX Runtime iterates towards the solution, and stops at a residual of 0.005 / classes.
    np.testing.assert_allclose(chances, estimates, atol=5e-3)


KEYS = np.random.default_rng(0).permutation(999).tolist()
test_large_values = table(
    [
        ml("LabelEncoder", Random((500,), i64, -9, 1200), keys_int64s=KEYS, values_int64s=KEYS[::-1]),
        ml(
            "LabelEncoder",
            given([np.nan, 2, 0.5, 9]),
            keys_floats=[2.0, np.nan, -1.0],
            values_int64s=[4, 5, 6],
            expect=lambda _: [5, 4, -1, -1],
        ),
        ml(
            "SVMRegressor",
            given([[1e4, 1e4 + 1]]),
            kernel_type="RBF",
            kernel_params=[0.5, 0.0, 0.0],
            n_supports=1,
            support_vectors=[1e4, 1e4],
            coefficients=[1.0],
            rho=[0.0],
        ),
    ]
)
