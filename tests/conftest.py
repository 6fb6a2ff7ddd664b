import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import pytest

import harness
import onnxruntime_ep_mlx

onnxruntime_ep_mlx.register_execution_provider_library()

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("ORTMLX_EXAMPLES", "60")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=harness.BACKENDS, scope="session")
def backend(request):
    """The provider options for each back end that this machine has."""
    return harness.BACKENDS[request.param]


@pytest.fixture(params=[name for name in harness.BACKENDS if "plain" not in name], scope="session")
def tuned(request):
    """The same without plain MLX, for work that it would take long over."""
    return harness.BACKENDS[request.param]
