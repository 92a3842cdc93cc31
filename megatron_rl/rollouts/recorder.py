"""Writing all ranks' groups to a rollout file, and warning of rewards that failed or are missing."""

from pathlib import Path

from megatron_rl.metrics.record import keep_last
from megatron_rl.metrics.rollouts import GroupSummary, by_key
from megatron_rl.rewards.scorer import failure_report
from megatron_rl.rollout import Group
from megatron_rl.rollouts import rollout_files
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.runtime.shared_file import write_together


class RolloutRecorder:
    """Every rank calls every method. A `folder` is "rollouts" or "eval"."""

    def __init__(self, output_dir: Path, files_kept: int | None, ranks: Ranks, console: Console) -> None:
        self.output_dir, self._files_kept, self._ranks, self._console = output_dir, files_kept, ranks, console
        self._warned = set[tuple[str, str | None]]()

    def record(self, folder: str, iteration: int, groups: list[Group]) -> list[GroupSummary]:
        """Write the file and delete old ones. Returns the summaries of all ranks' groups, in order."""
        self.write(folder, iteration, groups)
        summaries = self._ranks.concatenate([GroupSummary.of(group) for group in groups])
        if self._ranks.rank == 0:
            keep_last(self.output_dir, folder, self._files_kept)
        return sorted(summaries, key=lambda summary: summary.index)

    def write(self, folder: str, iteration: int, groups: list[Group]) -> None:
        pieces = {group.index: rollout_files.format_group(group).encode() for group in groups}
        write_together(self.output_dir / folder / rollout_files.file_name(iteration), pieces, self._ranks)

    def warn_of_failures(self, summaries: list[GroupSummary]) -> None:
        share, report = failure_report(failure for summary in summaries for failure in summary.failures)
        if share:
            self._console.warn(report)
        elif not any(summary.rewards for summary in summaries):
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
