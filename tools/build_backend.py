"""scikit-build-core, plus NVIDIA's compiler from PyPI where the CUDA back end is wanted and nvcc is missing."""

import os
import shutil
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

TOOLKIT = ["cuda-toolkit[nvcc,cudart,crt,cccl,nvvm,cublas,nvtx]>=13.5,<14"]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    setting = os.environ.get("ORTMLX_CUDA", "").upper()
    wanted = setting == "ON" or (not setting and shutil.which("nvidia-smi"))
    return build.get_requires_for_build_wheel(config_settings) + (
        TOOLKIT if wanted and not shutil.which("nvcc") else []
    )
