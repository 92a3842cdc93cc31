#!/usr/bin/env bash
# Run a command with TRL_PYTHON naming an interpreter that has TRL, for benchmarks only:
#   scripts/with_trl.sh .venv/bin/python -m benchmarks.speed --parts step
# Unless it is set, this installs TRL into .tools/trl, beside the torch and transformers of .venv.
set -euo pipefail

if [[ -z ${TRL_PYTHON:-} ]]; then
  root=$(cd "$(dirname "$0")/.." && pwd)
  folder=$root/.tools/trl
  if [[ ! -e $folder/ready ]]; then
    echo "installing TRL into $folder"
    "$root/.venv/bin/uv" venv --quiet --clear --python "$root/.venv/bin/python" "$folder"
    "$root/.venv/bin/uv" pip install --quiet --python "$folder/bin/python" --compile-bytecode \
      --constraint "$root/constraints.txt" trl==1.20.0 torch
    touch "$folder/ready"
  fi
  export TRL_PYTHON=$folder/bin/python
fi
exec "$@"
