#!/usr/bin/env bash
# Pack into .wheels what `python -m benchmarks.stages` needs on a GPU machine with no network: x86-64 Linux with
# Python 3.12 and the packages of scripts/gpu_machine.txt. Any Python with pip can pack; PYTHON names one.
set -euo pipefail
cd "$(dirname "$0")/.."

packed=$(mktemp -d)
trap 'rm -rf "$packed"' EXIT
# Each line has a package and what it needs. pydantic comes whole, since it refuses a core of another version.
if ! "${PYTHON:-python3}" -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --constraint constraints.txt --dest "$packed" \
  megatron-core \
  pydantic pydantic-core annotated-types typing-extensions typing-inspection \
  trl==1.20.0 datasets dill==0.4.1 multiprocess==0.70.19; then
  echo "error: could not download the wheels; run this where pip reaches a package index" >&2
  exit 2
fi
rm -rf .wheels
mkdir .wheels
mv "$packed"/*.whl .wheels
echo "packed $(du -sh .wheels | cut -f1) into .wheels"
