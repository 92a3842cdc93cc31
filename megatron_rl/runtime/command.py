"""What the commands that start no training share: their parser, their warnings and their exit status."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

from megatron_rl.errors import Outage, UserError
from megatron_rl.runtime.console import one_line
from megatron_rl.runtime.log import log_no_requests


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


@contextlib.contextmanager
def mistakes_exit_2() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
    log_no_requests()
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    except (UserError, OSError, Outage) as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Outage) else 2)


def warn(line: str) -> None:
    print(f"warning: {one_line(line)}", file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
