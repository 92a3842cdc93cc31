"""`CommandAgent`: each episode is a program of the user's, which talks to the endpoint."""

import asyncio
import contextlib
import json
import os
import shlex
import shutil
import signal
import tempfile
from pathlib import Path

from megatron_rl.envs.dataset import DatasetAgent
from megatron_rl.envs.episode import Episode, holding
from megatron_rl.errors import UserError
from megatron_rl.rewards.verdict import Score

MODEL_NAME = "policy"
_MOST_SCORE_BYTES, _LAST_OUTPUT_BYTES = 2**16, 2000


class CommandAgent(DatasetAgent):
    command: str | list[str] | None = None
    max_processes: int = 64
    """On each replica."""

    def configure(self, folder: Path) -> None:
        try:
            self._words = shlex.split(self.command) if isinstance(self.command, str) else self.command or []
        except ValueError as error:
            raise UserError(f"command cannot be split into words ({error}); write it as a list") from None
        if not self._words:
            raise UserError("command is missing; add one, such as [python, agent.py]")
        program = self._words[0]
        if not shutil.which(folder.absolute() / program if "/" in program else program):
            raise UserError(f"command starts with {program}, which is no program on PATH or in {folder}")
        if self.max_processes < 1:
            raise UserError("max_processes must be positive")
        self._slots = asyncio.Semaphore(self.max_processes)
        super().configure(folder)

    async def episode(self, episode: Episode) -> Score:
        async with holding(self._slots, episode):
            with tempfile.TemporaryDirectory(prefix="episode-", ignore_cleanup_errors=True) as folder:
                await self._run(episode, Path(folder))
                return self._score(Path(folder, "score"))

    async def _run(self, episode: Episode, folder: Path) -> None:
        prompt, messages = episode.prompt, episode.messages
        task = {"messages": messages, "gold": prompt.gold, "columns": prompt.columns}
        (folder / "task.json").write_text(json.dumps(task, default=str))
        (folder / "prompt").write_text(messages[-1]["content"], encoding="utf-8", errors="replace")
        (folder / "work").mkdir()
        with (folder / "prompt").open("rb") as given, (folder / "output").open("wb+") as output:
            process = await asyncio.create_subprocess_exec(
                *self._words,
                cwd=self.folder,
                env=os.environ | _variables(episode, folder),
                stdin=given,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                status = await process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
            if status:
                output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_OUTPUT_BYTES))
                last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise UserError(f"ran a command that ended with status {status}: {last_line:.300}")

    def _score(self, path: Path) -> Score:
        if not path.exists():
            if not self.rewards:
                raise UserError("ran a command that wrote no score to $MEGATRON_RL_SCORE, and there are no rewards")
            return None
        with path.open("rb") as file:
            try:
                return json.loads(file.read(_MOST_SCORE_BYTES))
            except ValueError:
                raise UserError('ran a command whose score is neither a number nor {"score": …, "acc": …}') from None


def _variables(episode: Episode, folder: Path) -> dict[str, str]:
    """By the names that OpenAI's and Anthropic's clients read. A cluster's proxy cannot reach the endpoint."""
    root = episode.base_url.removesuffix("/v1")
    host = root.removeprefix("http://").rpartition(":")[0]
    direct = ",".join(filter(None, [host, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), episode.base_url),
        "ANTHROPIC_BASE_URL": root,
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), episode.api_key),
        **dict.fromkeys(("OPENAI_MODEL", "ANTHROPIC_MODEL"), MODEL_NAME),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), direct),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # it would change the system prompt at every call
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "MEGATRON_RL_TASK": str(folder / "task.json"),
        "MEGATRON_RL_SCORE": str(folder / "score"),
        "MEGATRON_RL_WORKDIR": str(folder / "work"),
    }
