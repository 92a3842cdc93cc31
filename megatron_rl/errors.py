"""The error for a user's mistake."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The command prints the message as one line and exits with status 2."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(word), names, n=1):
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(names)}"
