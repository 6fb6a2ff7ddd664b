"""Mistakes in options are errors even with Python's fallback on, which would otherwise hide them."""

import onnxruntime as ort
import pytest

from harness import HAS_GPU, Graph, Random, check
from onnxruntime_ep_mlx import EP_NAME

MISTAKES = [
    ({"devise": "cpu"}, "unknown option 'devise'; valid options: .*device, device_id.*allow_tf32"),
    ({"device": "tpu"}, r"'tpu'; valid values: \[auto, gpu, cpu\]"),
    ({"allow_tf32": "maybe"}, "'maybe'; valid values"),
    ({"cache_limit_bytes": "-1"}, "whole numbers"),
    ({"cache_limit_bytes": "1GB"}, "whole numbers"),
    ({"device": "gpu", "device_id": "7"}, "device_id" if HAS_GPU else "no GPU back end.*pip install"),
]


@pytest.mark.parametrize(("options", "message"), MISTAKES)
def test_mistake(options, message):
    g = Graph()
    with pytest.raises(Exception, match=message):
        ort.InferenceSession(g.model(g.Neg(Random((2,)))).SerializeToString(), providers=[(EP_NAME, options)])


def test_valid_options():
    g = Graph()
    check(g, [g.Neg(Random((2,)))], {"device": "auto", "device_id": 0, "allow_tf32": True, "cache_limit_bytes": 0})
