"""The error for a user's mistake, and the parts of its message."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator


class UserError(ValueError):
    """Bad input. The command prints the message as one line and exits with status 2."""


class Outage(RuntimeError):
    """A server that the run needs has failed for good. One line too, but status 1: another attempt may succeed."""


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(word), names, n=1):
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(names)}"


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Put a place, such as a file and line, in front of any user's mistake."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def describe(error: BaseException) -> str:
    """An exception in a user's own code, in one line."""
    if isinstance(error, UserError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {str(error)[:300]} ({frame.filename} line {frame.lineno})"


class RankLost(Exception):
    """Another rank has died. It is nobody's mistake, so the run is worth starting again."""
