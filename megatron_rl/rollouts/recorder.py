"""Writing all ranks' groups to a rollout file, and warning of rewards that failed or are missing."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from megatron_rl.errors import UserError
from megatron_rl.metrics.record import keep_last
from megatron_rl.metrics.rollouts import GroupSummary, by_key
from megatron_rl.rewards.scorer import failure_report
from megatron_rl.rollout import Group
from megatron_rl.rollout_json import encode_lines
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.checkpoints import iteration_name
from megatron_rl.storage.files import FORMAT, partial_path, publish

_EDGE = 64  # bytes at each end of a piece that are read back
_REMEDY = "put --rl-output-dir on a file system that all nodes share, such as Lustre or NFS"


class RolloutRecorder:
    """Every rank calls every method. A `folder` is "rollouts" or "eval"."""

    def __init__(
        self, output_dir: Path, files_kept: int | None, ranks: Ranks, console: Console, needs_rewards: bool = True
    ) -> None:
        self._needs_rewards = needs_rewards
        self.output_dir, self._files_kept, self._ranks, self._console = output_dir, files_kept, ranks, console
        self._warned = set[tuple[str, str | None]]()

    def record(self, folder: str, iteration: int, groups: list[Group]) -> list[GroupSummary]:
        """Write the file and delete old ones. Returns the summaries of all ranks' groups, in order."""
        self.write(folder, iteration, groups)
        summaries = self._ranks.concatenate([GroupSummary(group) for group in groups])
        if self._ranks.rank == 0:
            keep_last(self.output_dir, folder, self._files_kept)
        return sorted(summaries, key=lambda summary: summary.index)

    def write(self, folder: str, iteration: int, groups: list[Group]) -> None:
        with_routes = folder == "rollouts"  # they are large, and nothing trains on an evaluation
        pieces = {group.index: encode_lines(group, FORMAT, with_routes).encode() for group in groups}
        write_together(self.output_dir / folder / f"{iteration_name(iteration)}.jsonl", pieces, self._ranks)

    def warn_of_failures(self, summaries: list[GroupSummary]) -> None:
        share, report = failure_report(failure for summary in summaries for failure in summary.failures)
        if share:
            self._console.warn(report)
        if not self._needs_rewards:
            summaries = [summary for summary in summaries if summary.has_rewards]
        elif not (share or any(summary.rewards for summary in summaries)):
            self._console.warn("no reward applied to any response: every score was None")
            return
        self._warn_of_missing_scores(summaries)

    def _warn_of_missing_scores(self, summaries: list[GroupSummary]) -> None:
        """Once for each reward. One that means None or NaN as "wrong" would otherwise look perfect."""
        for env_id, groups in by_key((group.env_id, group) for group in summaries).items():
            sound = [(group, group.failures.count(None)) for group in groups]
            partial = {name for group, count in sound for name, scores in group.parts.items() if len(scores) < count}
            unscored = sum(count - len(group.rewards) for group, count in sound)
            total = sum(len(group.lengths) for group in groups)
            left = f"{unscored} of {total} responses have no reward, and are left out of the mean and the advantages"
            for name in sorted(partial):
                effect = left if unscored else "it adds 0 to their rewards"
                self._warn_once(
                    (env_id, name),
                    f"reward {name} of {env_id} gave None or NaN to some responses of a group, and scored others: "
                    f"{effect}; if they are wrong, return a number",
                )
            if unscored and not any(env_id == known for known, _ in self._warned):
                self._warn_once((env_id, None), f"every reward of {env_id} gave None or NaN for some prompts: {left}")

    def _warn_once(self, key: tuple[str, str | None], line: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self._console.warn(line)


def write_together(path: Path, pieces: dict[int, bytes], ranks: Ranks) -> None:
    """Each rank writes its own numbered pieces, so that none has to take in the others'.

    Every rank calls this. The file has all pieces in order of number, or is absent.
    """
    partial = partial_path(path)
    mine = np.array([(number, len(piece)) for number, piece in pieces.items()], np.int64).reshape(-1, 2)
    table = np.concatenate(ranks.gather(mine))
    numbers, sizes = table[table[:, 0].argsort()].T
    assert (np.diff(numbers) > 0).all()
    starts = (sizes.cumsum() - sizes)[numbers.searchsorted(mine[:, 0])]
    placed = list(zip(starts.tolist(), pieces.values(), strict=True))

    def on_each(takes_part: bool, action: Callable[[], None]) -> None:
        """Waits for all ranks. They fail alike, or the removal of the file would hide the first cause."""
        failure = None
        try:
            if takes_part:
                action()
        except (OSError, UserError) as error:
            failure = error
        if failure := next(filter(None, ranks.gather(failure)), None):
            raise failure

    try:
        on_each(ranks.rank == 0, lambda: _create(partial, int(sizes.sum())))
        on_each(bool(placed), lambda: _write(partial, placed))
        on_each(bool(placed), lambda: _check(partial, placed))
        on_each(ranks.rank == 0, lambda: publish(partial, path))
    finally:
        if ranks.rank == 0:
            partial.unlink(missing_ok=True)


def _create(path: Path, size: int) -> None:
    """At its full size: an NFS client would fill a page beyond the end with zeros, over another node's bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)


def _write(path: Path, placed: list[tuple[int, bytes]]) -> None:
    """Write-only, or an NFS client would read whole pages and write them back."""
    try:
        descriptor = os.open(path, os.O_WRONLY)
    except FileNotFoundError:
        raise UserError(f"a rank cannot see what rank 0 wrote in {path.parent}; {_REMEDY}") from None
    with open(descriptor, "wb") as file:
        for start, piece in placed:
            file.seek(start)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def _check(path: Path, placed: list[tuple[int, bytes]]) -> None:
    """A file system that stores whole pages or whole files for each writer loses the ends of pieces."""
    with path.open("rb", buffering=0) as file:
        for start, piece in placed:
            for offset in (0, max(0, len(piece) - _EDGE)):
                edge = piece[offset : offset + _EDGE]
                if os.pread(file.fileno(), len(edge), start + offset) != edge:
                    raise UserError(f"in {path.parent}, one rank's write replaced another's; {_REMEDY}")
