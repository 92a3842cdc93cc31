"""The shrunken job's runs and checks, from top to bottom. This process only directs them: each part runs in a fork."""

import functools
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from megatron_rl.config.flags import first_obstacle
from megatron_rl.config.settings import logprob_temperature
from megatron_rl.errors import UserError
from megatron_rl.preflight.checks import Skipped
from megatron_rl.preflight.measures import Measure
from megatron_rl.preflight.reference import DESCENT
from megatron_rl.preflight.runs import Run, RunFailed
from megatron_rl.rehearsal import measures, recorded
from megatron_rl.rehearsal.forks import Forks
from megatron_rl.rehearsal.job import Command, Job
from megatron_rl.rehearsal.report import Report, count
from megatron_rl.rehearsal.shrinking import ROLLOUT_BATCHES, Small, for_a_replay, on_one_rank
from megatron_rl.rehearsal.stand_ins import StandIns
from megatron_rl.rollouts.replay import find_files
from megatron_rl.runtime.children import stated_error
from megatron_rl.storage.checkpoints import CheckpointFolder

# Without the scores, which say nothing of the real model.
_PROGRESS = re.compile(r"step +\d+/\d+|held-out at step \d+|continuing from .* step \d+|refit verified")
_UNSCORED = re.compile(r"warning: .* could not be scored: (?:for \d+ of them, )?(.*)")
_ONE_STEP = "--train-iters 1 --lr 0 --no-save-optim"


class SmallJob:
    def __init__(self, job: Job, small: Small, folder: Path, forks: Forks, report: Report) -> None:
        self._job, self._flags, self._small = job, job.flags, small
        self._folder, self._forks, self._report = folder, forks, report
        self._stand_ins = StandIns(job, folder / "models", folder / "start" / "checkpoints")
        self._start, self._total = self._stand_ins.policy, ROLLOUT_BATCHES * small.steps
        self._saved = self._total - small.steps
        self._temperature = 1.0 if job.learns_from == "demonstrations" else logprob_temperature(job.flags)
        self.command = small.command.with_values(**self._stand_ins.arguments)
        if job.flags.rl_replay_rollouts:
            self.command = self.command.with_values(rl_replay_rollouts=folder / "replayed")

    def rehearse(self) -> None:
        """A user's mistake is raised. A check that fails does not stop the rest, but a run that fails does."""
        self.write_inputs()
        if self._flags.skip_train:
            self._report.begin(f"evaluating on {count(self._small.ranks, 'rank')}")
            self._evaluations(self._run_the_job())
            return
        whole, resumed = self._train_twice()
        self._steps(resumed)
        self._evaluations(resumed)
        self._resumption(whole, resumed)
        if not self._flags.rl_rollout_only:
            self._numbers(resumed)
        elif self._flags.hf_model:
            self._check("log-probs", [], lambda: measures.sampler(resumed, self._start, self._temperature))

    def write_inputs(self) -> None:
        self._report.begin("making small random models")
        self._call("models", lambda: self._stand_ins.write(self._small.shape))
        if not self._flags.hf_model:
            self._write_a_checkpoint()
        if self._flags.rl_replay_rollouts:
            self._call("replay", self._shorten_the_replay)

    def _write_a_checkpoint(self) -> None:
        """Megatron initialises it. A reference could not be built again from weights that were never saved."""
        line, folder = {"prompt_tokens": [0], "response_tokens": [1, 2], "reward": 0.0}, self._folder / "any-rollouts"
        recorded.write(folder, 1, [line | {"group": group} for group in range(self._small.prompts)])
        command = for_a_replay(self._small.command, self._job, self._small, "sft", folder)
        self._run("start", command.without(["moe_enable_routing_replay"]), self._small.trainers, _ONE_STEP)

    def _shorten_the_replay(self) -> None:
        flags, files = self._flags, find_files(Path(self._flags.rl_replay_rollouts))
        groups = self._small.prompts * (2 if (flags.rl_oversample_factor or 1) > 1 else 1)
        for number in range(ROLLOUT_BATCHES):
            rollouts = recorded.read(files[number % len(files)], groups, self._small.group_size)
            rollouts = recorded.shortened(rollouts, flags.rl_keep_sampling_mask)
            rollouts = [each | {"routes": None, "policy_versions": None} for each in rollouts]
            if flags.hf_model:  # against the real model's log-probs, every ratio would be clipped
                rollouts = recorded.with_logprobs(rollouts, self._start, self._temperature)
            recorded.write(self._folder / "replayed", number + 1, rollouts)

    def _train_twice(self) -> tuple[Run, Run]:
        """The first attempt takes every step, and is killed in its last save. So the second takes the last again."""
        folder, whole = self._folder / "run", self._folder / "unbroken"
        self._report.begin(f"training for {self._total} steps on {count(self._small.ranks, 'rank')}, until a SIGKILL")
        self._run_the_job(killed_at=CheckpointFolder(folder / "checkpoints").staging(self._total))
        shutil.copytree(folder, whole, ignore=shutil.ignore_patterns("checkpoints"))
        shutil.rmtree(folder / "output")
        self._report.begin("running the same command again")
        return Run(whole, 0), self._run_the_job()

    def _steps(self, run: Run) -> None:
        flags, steps = self._flags, [line for line in measures.lines_of(run) if line["iteration"] > 0]
        broken = sum(line.get(name, 0) is None for line in steps for name in ("lm loss", "grad_norm"))
        found = [
            Measure("steps in metrics.jsonl", len(steps), self._total, self._total),
            Measure("losses and gradients that are not finite", broken, at_most=0),
        ]
        what = "only sampled" if flags.rl_rollout_only else flags.rl_algorithm
        if flags.clip_grad and not flags.rl_rollout_only:  # without clipping, no norm is measured
            updates = sum(bool(line.get("grad_norm")) for line in steps)
            what += f", {updates} with a gradient"
            if not updates:
                self._report.warn("no step of the rehearsal had a gradient, though its rewards were drawn at random")
        self._report.add("steps", f"{len(steps)} steps: {what}", measures=[each for each in found if not each.holds])

    def _evaluations(self, run: Run) -> None:
        if not (lines := [line for line in measures.lines_of(run) if any(name.startswith("eval/") for name in line)]):
            self._report.add("evaluation", skipped="the job evaluates nothing")
            return
        ids = (each.env_id for each in self._job.environments)
        evaluated = [env_id for env_id in ids if any(name.startswith(f"eval/{env_id}/") for name in lines[-1])]
        steps = " and ".join(str(line["iteration"]) for line in lines)
        self._report.add("evaluation", f"{', '.join(evaluated)}, at step {steps}")

    def _resumption(self, whole: Run, resumed: Run) -> None:
        flags, done = self._flags, self._saved
        if f"continuing from the checkpoint of step {done}," not in resumed.output:
            self._report.fail("resume", f"the run in {resumed.folder} did not continue from step {done}")
            return
        text = f"killed while it saved step {self._total}, and continued from step {done}"
        is_exact = all(each.is_one_turn for each in self._job.environments) and not flags.rl_generator_ranks
        is_same = functools.partial(measures.same_rollouts, whole, resumed, done)
        same_tokens = is_same(("prompt_tokens", "response_tokens"))
        obstacles = {
            "a generation lag samples from other weights after a restart": self._job.has_a_lag,
            "--no-save-optim starts a new optimizer": flags.no_save_optim,
            "episodes that wait for tools or servers need not repeat": not (is_exact or same_tokens),
            "the rewards do not repeat": same_tokens and not is_same(("reward",)),
        }
        if obstacle := first_obstacle(obstacles):
            self._report.add("resume", text)
            self._report.untried.append(f"comparing the resumed run with an unbroken one, as {obstacle}")
            return
        limit = 0.0 if is_exact else measures.TOLERANCE.resume
        same = Measure("rollout batches that differ from the unbroken run's", not same_tokens, at_most=0)
        self._check("resume", [text], lambda: [same, *measures.resumption(whole, resumed, done, self._total, limit)])

    def _numbers(self, run: Run) -> None:
        """The log-probs, the gradient and the export."""
        flags, small, start, replayed = self._flags, self._small, self._start, self._folder / "first-rollouts"
        is_grpo, samples = small.group_size > 1, self._job.samples
        temperature = self._temperature if is_grpo else 1.0  # the cross-entropy knows no temperature, and no sets
        self._report.begin("taking one step on the first rollouts, for its gradient")
        number = self._call("first-rollouts", lambda: self._write_first_rollouts(run, replayed, is_grpo, temperature))
        command = for_a_replay(self.command, self._job, small, "grpo" if is_grpo else "sft", replayed)
        step = self._run("gradient", command, small.trainers, DESCENT if flags.hf_model else _ONE_STEP)
        loss = "GRPO's loss with random rewards" if is_grpo else "the cross-entropy"
        about = [f"of {loss}, on {number} of the job's rollouts, in its layout"]
        if flags.hf_model:
            self._report.begin("comparing with transformers")
            sampler = functools.partial(measures.sampler, run, start, self._temperature) if samples else list
            self._check("log-probs", [], lambda: [*sampler(), *measures.trainer(step, "transformers")])
            self._check("gradient", about, lambda: measures.gradient(step, start, replayed, is_grpo, temperature))
            self._check("export", [], lambda: measures.export(run, start, self._saved, self._temperature))
            return
        self._report.untried.append("transformers and an export, which need --hf-model")
        if samples and (is_grpo or (self._temperature == 1 and not flags.rl_keep_sampling_mask)):
            self._check("log-probs", [], lambda: measures.trainer(step, "the sampler"))
        else:
            self._report.add("log-probs", skipped="there are no others to compare the trainer's with")
        if small.trainers == 1:
            self._report.add("gradient", skipped="there is neither transformers nor another layout to compare with")
            return
        alone = self._run("gradient-alone", on_one_rank(command, small), 1, _ONE_STEP)
        self._check("gradient", about, lambda: measures.gradient_norms(step, alone))

    def _write_first_rollouts(self, run: Run, folder: Path, keeps_sets: bool, temperature: float) -> int:
        rollouts = recorded.shortened(measures.rollouts_after(run, 0), keeps_sets)
        if self._flags.hf_model:
            rollouts = recorded.with_logprobs(rollouts, self._start, temperature)
        recorded.write(folder, 1, rollouts)
        return len(rollouts)

    def _run_the_job(self, killed_at: Path | None = None) -> Run:
        """`killed_at` is the folder that a checkpoint's commit renames."""

        def before() -> None:
            self._stand_ins.install()
            if killed_at is not None:
                sys.addaudithook(functools.partial(_kill_before_renaming, str(killed_at)))

        def show(line: str) -> None:
            if progress := _PROGRESS.match(line):
                self._report.note(progress[0])
            elif unscored := _UNSCORED.match(line):
                self._report.warn(f"some of the random model's responses could not be scored: {unscored[1]}")

        folder = self._folder / "run"
        words = [*self.command.words(), f"--rl-output-dir={folder}"]
        run = Run(folder, self._forks.train(words, self._small.ranks, folder / "output", before, show))
        if killed_at is not None and run.status == -signal.SIGKILL and killed_at.exists():
            return run
        _require_success(run)
        if killed_at is not None:
            raise RunFailed(f"the run in {folder} ended before it saved step {self._total}")
        return run

    def _run(self, name: str, command: Command, ranks: int, more: str) -> Run:
        folder = self._folder / name
        words = [*command.words(), *more.split(), f"--rl-output-dir={folder}"]
        _require_success(run := Run(folder, self._forks.train(words, ranks, folder / "output")))
        return run

    def _call[T](self, name: str, function: Callable[[], T]) -> T:
        return self._forks.call(self._folder / "output" / name, function)

    def _check(self, check: str, lines: list[str], measure: Callable[[], Iterable[Measure]]) -> None:
        def measured() -> list[Measure] | str:
            try:
                return list(measure())
            except Skipped as skip:
                return str(skip)

        try:
            found = self._call(check, measured)
        except RunFailed as failure:
            self._report.fail(check, str(failure))
            return
        if isinstance(found, str):
            self._report.add(check, skipped=found)
        else:
            self._report.add(check, *lines, measures=found)


def _kill_before_renaming(folder: str, event: str, arguments: tuple[object, ...]) -> None:
    """An audit hook. A watcher in another process could come too late, once the run has ended."""
    if event == "os.rename" and str(arguments[0]) == folder:
        os.kill(os.getpid(), signal.SIGKILL)


def _require_success(run: Run) -> None:
    if run.status == 2:
        raise UserError(f"{stated_error(run.output)} (in the shrunken run, whose files are in {run.folder})")
    run.check()
