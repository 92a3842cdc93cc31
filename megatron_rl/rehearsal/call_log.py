"""While a recipe script is being read, the entry points write their arguments down in place of running.

The stand-in on the script's PATH runs this file by its path, so it imports only from the standard library.
"""

import json
import os
import sys
from collections.abc import Sequence

VARIABLE = "MEGATRON_RL_RECORD_CALLS"
"""Names the file that gets a line for each call."""


def record_and_exit_if_asked(words: Sequence[str]) -> None:
    """`words` are those after `megatron-rl`."""
    if path := os.environ.get(VARIABLE):
        _record(path, words)
        sys.exit(0)


def _record(path: str, words: Sequence[str]) -> None:
    # Whoever runs the call later takes on these variables, and must not record it again.
    variables = {name: value for name, value in os.environ.items() if name != VARIABLE}
    line = json.dumps({"words": list(words), "folder": os.getcwd(), "variables": variables})
    try:
        # It is never created: the variables may hold keys, and a late call would leave them behind.
        with open(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(f"{line}\n")
    except OSError as error:
        print(f"error: cannot record this call in {path} ({error.strerror}); unset {VARIABLE}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    _record(sys.argv[1], sys.argv[2:])
