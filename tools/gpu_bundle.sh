#!/usr/bin/env bash
# Gathers what a GPU host without a network needs, for tools/gpu_host.sh.
# Usage: gpu_bundle.sh FOLDER [PYTHON_VERSION of the host]
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1
ORTMLX_CUDA=ON python3 -m pip wheel --no-deps --wheel-dir "$folder" .
python3 -m pip download --no-deps --only-binary :all: --python-version "${2:-3.12}" --dest "$folder" \
  "$(grep -o 'mlx-cuda-13==[0-9.]*' pyproject.toml)" onnxruntime-gpu rich markdown-it-py mdurl
