"""A tool with which a model runs Python in a sandbox."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, cast

from megatron_rl.rewards.sandbox import Limits, Outcome, open_sandbox
from megatron_rl.rewards.sandbox.base import require_within

MAX_CODE_CHARACTERS = 2**20
_CALLS_TO_A_SERVER = 32


class PythonTool(Protocol):
    async def __call__(self, code: str) -> str:
        """What the program printed, and how it failed. Raises `Outage` if the sandbox itself did."""

    def check(self) -> None:
        """Raise `UserError` if there is no working sandbox."""


def python_tool(
    *,
    seconds: float = Limits.seconds,
    memory_mb: int = Limits.memory_mb,
    processes: int | None = None,
    temp_mb: int | None = None,
    sandbox_url: str | None = None,
    max_characters: int = 4000,
    concurrency: int | None = None,
) -> PythonTool:
    """A tool named `python`, with these limits. At most `concurrency` programs run at once, and the others wait."""
    sandbox, limits = open_sandbox(sandbox_url, processes, temp_mb), Limits(seconds, memory_mb)
    if concurrency is None:
        concurrency = _CALLS_TO_A_SERVER if sandbox_url else min(8, os.cpu_count() or 1)
    require_within("concurrency", concurrency, 1, 1024)
    require_within("max_characters", max_characters, 100, limits.output_bytes)
    # Threads keep a program's clock true while the event loop stands still, as it may during a training step.
    threads = ThreadPoolExecutor(concurrency, thread_name_prefix="python-tool")

    async def python(code: str) -> str:
        """Run a Python program and return what it prints. Each call starts afresh, so print what you need.

        Args:
            code: The source of the whole program.
        """
        if not isinstance(code, str) or len(code) > MAX_CODE_CHARACTERS:
            raise ValueError(f"code must be text of at most {MAX_CODE_CHARACTERS:,} characters")
        outcome = await asyncio.wrap_future(threads.submit(sandbox.run, code, "", limits))
        return _report(outcome, limits, max_characters)

    vars(python)["check"] = lambda: sandbox.check(limits)
    return cast(PythonTool, python)


def _report(outcome: Outcome, limits: Limits, max_characters: int) -> str:
    text = "\n".join(filter(None, (outcome.stdout.rstrip(), outcome.stderr.rstrip())))
    if len(text) > max_characters:  # the end holds the result, or the error
        half = max_characters // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    if outcome.exceeded == "time":
        note = f"[stopped after {limits.seconds:g} seconds]"
    elif outcome.exceeded == "output":
        note = "[stopped for printing too much]"
    else:
        note = f"[exit status {outcome.status}]" if outcome.status else ""
    return f"{text}\n{note}".strip("\n") or "[the program printed nothing]"


python = python_tool()
