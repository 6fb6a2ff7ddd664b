#!/usr/bin/env bash
# Checks formatting and types everywhere, and runs clang-tidy on the C++ files changed since LINT_BASE: by
# default since origin/main, or in the last commit if that is where we are.
set -euo pipefail
cd "$(dirname "$0")/.."

ruff check .
ruff format --check .
mypy
git ls-files -z '*.h' '*.cpp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror

base=${LINT_BASE:-$(git merge-base origin/main HEAD 2>/dev/null || git rev-parse HEAD)}
if [[ $base == $(git rev-parse HEAD) ]]; then base=$(git rev-parse --quiet --verify HEAD~1 || echo HEAD); fi
cmake -S . -B build/lint -G Ninja -DPython_EXECUTABLE="$(command -v python)" -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON >/dev/null
# Left to itself, clang-tidy takes the standard library of the system's GCC, which may be an older one.
library=(--extra-arg=-nostdinc++)
for folder in $("${CXX:-c++}" -E -x c++ -v /dev/null 2>&1 | grep '^ /[^ ]*/c++[^ ]*$'); do
  library+=("--extra-arg=-isystem$folder")
done
git diff --name-only --diff-filter=d "$base" -- 'src/*.cpp' |
  while read -r file; do if grep -q "$file" build/lint/compile_commands.json; then echo "$file"; fi; done |
  xargs -r -n 1 -P "$(getconf _NPROCESSORS_ONLN)" clang-tidy --quiet -p build/lint "${library[@]}"
