#!/usr/bin/env bash
# Run the GPU stages on the CPU at a tiny size, in an environment with only the packages of scripts/gpu_machine.txt:
#   scripts/rehearse.sh [--stages A,B] [other options of benchmarks.stages]
# REHEARSAL_ENV names the environment's folder, of about 5 GB. It needs uv, which `make setup` puts in .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=${REHEARSAL_ENV:-.tools/rehearsal}
if ! cmp --silent scripts/gpu_machine.txt "$folder/gpu_machine.txt"; then
  [[ -x .venv/bin/uv ]] || { echo "error: .venv has no uv; run make setup" >&2; exit 2; }
  if [[ -e $folder && ! -e $folder/pyvenv.cfg ]]; then
    echo "error: $folder is not a virtual environment; set REHEARSAL_ENV to a new folder" >&2
    exit 2
  fi
  echo "installing into $folder"
  .venv/bin/uv venv --quiet --clear --python .venv/bin/python "$folder"
  .venv/bin/uv pip install --quiet --python "$folder/bin/python" --requirements scripts/gpu_machine.txt
  cp scripts/gpu_machine.txt "$folder"
fi
# Triton 3.6's interpreter, which no GPU uses, fails at every loop under this NumPy. This is its later releases' line.
sed -i 's/lambda self: int(self.handle.data))/lambda self: int(self.handle.data.squeeze()))/' \
  "$folder"/lib/python*/site-packages/triton/runtime/interpreter.py
[[ -d .wheels ]] || PYTHON=$folder/bin/python scripts/pack_wheels.sh

# A CPU interprets the kernels, so it gets more time. The processes share its cores, where waiting threads would spin.
exec env -u PYTHONPATH OMP_NUM_THREADS=1 "$folder/bin/python" -m benchmarks.stages --rehearse \
  --output-dir runs/rehearsal --stage-seconds 3600 --run-seconds 900 "$@"
