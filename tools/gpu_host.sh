#!/usr/bin/env bash
# Unpacks a bundle beside the host's own Python packages, and runs a command with it: by default all tests on
# the GPU, then the benchmark. The host needs torch for CUDA 13, the other test packages, and pytest-xdist.
# Usage: gpu_host.sh FOLDER [COMMAND...]
set -euo pipefail
cd "$(dirname "$0")/.."
site=${ORTMLX_SITE:-$PWD/build/site}
mkdir -p "$site"
shopt -s nullglob
for archive in "$1"/*.whl; do python3 -m zipfile -e "$archive" "$site"; done
for archive in "$1"/*.tar.xz; do tar -C "$site" -I 'xz -T0' -xf "$archive"; done
# MLX and the provider look for NVIDIA's libraries beside their own folders.
ln -sfn "$(python3 -c 'import nvidia; print(next(iter(nvidia.__path__)))')" "$site/nvidia"
export PYTHONPATH=$site ORT_DISABLE_TELEMETRY=1 ORTMLX_BACKENDS=${ORTMLX_BACKENDS:-gpu,gpu-plain}
shift
if (($#)); then exec "$@"; fi
python3 -m pytest -n 8 -m ''
python3 benchmarks/compare.py --serving
