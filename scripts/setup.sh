#!/usr/bin/env bash
# Build .venv with uv, at the tested versions. `make setup` runs this.
set -euo pipefail
cd "$(dirname "$0")/.."

# Print the first interpreter that really runs and is at least 3.$1. A pyenv shim can be on PATH and fail.
find_python() {
  local pyenv=${PYENV_ROOT:-$HOME/.pyenv} candidate
  for candidate in python3.12 "$pyenv"/versions/3.12*/bin/python python3.13 python3 "$pyenv"/versions/3.*/bin/python; do
    if "$candidate" -c "import sys; assert sys.version_info >= (3, $1); print(sys.executable)" 2>/dev/null; then
      return
    fi
  done
  return 1
}

python=${PYTHON:-$(find_python 12 || true)}

uv=$(command -v uv || true)
if ! "$uv" --version >/dev/null 2>&1; then
  uv=.tools/bin/uv
  if [ ! -x "$uv" ]; then
    bootstrap=${python:-$(find_python 8 || true)}
    if ! { "$bootstrap" -m venv --clear .tools && .tools/bin/pip install --quiet uv; }; then
      echo "error: could not install uv; install it, or a Python 3 with venv and pip, and run make again" >&2
      exit 2
    fi
  fi
fi

# With no interpreter found, uv fetches one.
[ -x .venv/bin/python ] || "$uv" venv --quiet --clear --python "${python:-3.12}" .venv
echo "installing into .venv ($(.venv/bin/python --version))"
"$uv" pip install --quiet --python .venv/bin/python --constraint constraints.txt --editable '.[dev]'

# One of reasoning-gym's dependencies is built from C, and nothing else here needs a compiler.
"$uv" pip install --quiet --python .venv/bin/python --constraint constraints.txt reasoning-gym ||
  echo "warning: could not install reasoning-gym, which needs a C compiler; its tests will be skipped" >&2

# Transformer Engine's Python half, for tests/te_on_cpu. It stays off the path: without its libraries it fails to import.
"$uv" pip install --quiet --python .venv/bin/python --constraint constraints.txt --no-deps --compile-bytecode \
  --target .venv/transformer-engine transformer-engine

# Cache the bytecode of what training imports. Where Python may not write it, every start compiles it again.
PYTHONDONTWRITEBYTECODE='' .venv/bin/python -W ignore -c '
import contextlib, datasets, megatron_rl.config.assemble, megatron_rl.rewards.math_answers, torch.utils.tensorboard
from transformers import AutoTokenizer, LlamaForCausalLM
with contextlib.suppress(ImportError):
    import reasoning_gym' 2>.venv/first-import.log || { cat .venv/first-import.log >&2; exit 1; }
