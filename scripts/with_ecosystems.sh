#!/usr/bin/env bash
# Run a command with OPENENV_PYTHON, VERIFIERS_PYTHON and NEMO_GYM_PYTHON naming interpreters that have those packages:
#   scripts/with_ecosystems.sh .venv/bin/pytest tests/on_ecosystems.py
# Unless its variable is set, each is installed into a folder of its own in .tools/ecosystems, as their pins conflict.
# nemo-gym needs Python 3.13.14 or later: PYTHON_313, or else one that uv finds on this machine.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)

provide() {
  local variable=$1 package=$2 python=$3
  local folder=$root/.tools/ecosystems/${package%%=*}
  [[ -z ${!variable:-} ]] || return 0
  if [[ ! -e $folder/ready ]]; then
    echo "installing $package into $folder"
    if ! "$root/.venv/bin/uv" venv --quiet --clear --no-project --no-python-downloads --python "$python" "$folder"; then
      echo "error: no Python $python for $package; set PYTHON_313 to one, or set $variable" >&2
      exit 2
    fi
    "$root/.venv/bin/uv" pip install --quiet --python "$folder/bin/python" "$package"
    touch "$folder/ready"
  fi
  export "$variable=$folder/bin/python"
}

provide OPENENV_PYTHON openenv==0.10.0 "$root/.venv/bin/python"
provide VERIFIERS_PYTHON verifiers==0.4.0 "$root/.venv/bin/python"
provide NEMO_GYM_PYTHON nemo-gym==0.7.0 "${PYTHON_313:->=3.13.14}"
exec "$@"
