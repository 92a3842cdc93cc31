"""One job's rehearsal, from top to bottom. This process only directs it: every part runs in a fork."""

import functools
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import transformers

from megatron_rl.config.algorithm import BUILT_IN_FLAGS, own_arguments, weights_arguments
from megatron_rl.config.settings import logprob_temperature
from megatron_rl.errors import UserError
from megatron_rl.preflight.checks import Skipped
from megatron_rl.preflight.measures import Measure
from megatron_rl.preflight.reference import DESCENT
from megatron_rl.preflight.runs import Run, RunFailed
from megatron_rl.rehearsal import measures, models, recorded
from megatron_rl.rehearsal.forks import Forks
from megatron_rl.rehearsal.job import Command, Job, model_arguments
from megatron_rl.rehearsal.report import Report
from megatron_rl.rehearsal.shrinking import ROLLOUT_BATCHES, changes, shrink_job
from megatron_rl.rehearsal.stand_ins import StandIns
from megatron_rl.rehearsal.trials import try_environments
from megatron_rl.rollouts.replay import find_files
from megatron_rl.runtime.children import stated_error
from megatron_rl.storage.checkpoints import CheckpointFolder

# A run that replays rollouts under a loss of the rehearsal's choosing keeps all other flags.
_NOT_FOR_A_REPLAY = re.compile(
    r"^(rl_)?inference_(?!max_seq_length|.*logprobs_mode)|^refit|^kv_cache|chunked_prefill|^grpo_|^langrl_|eval|^global_batch"
    r"|^rl_(?!lora|image|model_family|default_temp|keep_sampling|prefix_sharing|.*sequence_packing)"
    r"|^lr|weight_decay|^optimizer$|^adam|^sgd|^muon|^lion|^clip_grad|^save_interval|^train_iters|^async_save"
    r"|^moe_(aux|z)_loss|^moe_router_bias_update"
)
_ON_ONE_RANK = re.compile(r"parallel|pipeline|^overlap_|distributed_optimizer|^distribute_saved|per_vp_stage")
# Without the scores, which say nothing of the real model.
_PROGRESS = re.compile(r"step +\d+/\d+|held-out at step \d+|continuing from .* step \d+|refit verified")
_LACKING = re.compile(r"warning: a real run would stop here: (\S+)")


@dataclass(frozen=True)
class Options:
    gpus: int | None
    gold_answers: int
    answer_forms: Sequence[str]


class Rehearsal:
    def __init__(self, job: Job, options: Options, folder: Path, forks: Forks, report: Report) -> None:
        self._job, self._options, self._folder, self._forks, self._report = job, options, folder, forks, report
        self._flags, self._start = job.flags, folder / "models" / "policy"
        self._temperature = 1.0 if job.learns_from == "demonstrations" else logprob_temperature(job.flags)

    def run(self) -> None:
        """A user's mistake is raised. A check that fails does not stop the rest, but a run that fails does."""
        lacking = self._dry_run()
        if self._job.environments:
            self._try_environments()
        self._small = shrink_job(self._job, lacking)
        self._total = ROLLOUT_BATCHES * self._small.steps
        self._saved = self._total - self._small.steps
        self._command, self._stand_ins = self._make_stand_ins()
        self._list_differences()
        if self._flags.skip_train:
            self._report.begin(f"evaluating on {_count(self._small.ranks, 'rank')}")
            self._evaluations(self._launch("run", self._command, self._small.ranks))
            return
        whole, resumed = self._train_twice()
        self._steps(resumed)
        self._evaluations(resumed)
        self._resumption(whole, resumed)
        self._against_transformers(resumed)

    def _dry_run(self) -> list[str]:
        """Returns the flags for which this machine lacks something."""
        job, report, lacking = self._job, self._report, list[str]()
        size = _count(job.ranks, "GPU") + ("" if self._options.gpus else ", the fewest that the layout needs")
        report.begin(f"checking the real flags and data, for {size}")
        report.reword = functools.partial(_reword, {outline: name for name, outline in job.models.items()})
        teachers = {each.env_id: job.models[each.teacher] for each in job.environments if each.teacher in job.models}
        logs = self._folder / "dry-run-output"
        logs.mkdir()

        def relay(line: str) -> None:
            if found := _LACKING.match(line):
                lacking.append(found[1])
            elif line.startswith("warning: "):
                report.warn(line.removeprefix("warning: "))

        words = ["train", *job.checked.words(), f"--rl-dry-run={job.ranks}"]
        if status := self._forks.launch(1, StandIns(teachers).install, relay, words, logs):
            output = (logs / "0.txt").read_text(errors="replace")
            cause = report.reword(stated_error(output) or output.strip().rpartition("\n")[2])
            raise UserError(cause) if status == 2 else RunFailed(f"the dry run failed: {cause} (see {logs / '0.txt'})")
        report.add("flags", f"the real command is accepted for {size}")
        return lacking

    def _try_environments(self) -> None:
        options = self._options
        self._report.begin("trying the rewards on gold answers, and the agents on scripted turns")
        trials = self._call("trials", try_environments, self._job, options.gold_answers, options.answer_forms)
        for check in ("rewards", "episodes"):
            if lines := [f"{env_id}: {trial.summary}" for own, env_id, trial in trials if own == check]:
                self._report.add(check, *lines)
        for _, env_id, trial in trials:
            if trial.doubt:
                self._report.warn(f"{env_id}: {trial.doubt}")
        if not options.gold_answers:
            self._report.untried.append("the rewards on gold answers: --gold-answers 0")

    def _make_stand_ins(self) -> tuple[Command, StandIns]:
        """The small command, for random models in place of all that the job names."""
        job, flags, command = self._job, self._flags, self._small.command
        self._report.begin("making small random models")
        named = {name: flags[name] for name in model_arguments(flags)}
        if flags.rl_teacher_url:
            named.setdefault("rl_teacher_model", flags.rl_teacher_url[0])
        teachers = {each.env_id: each.teacher for each in job.environments if each.teacher}
        others = [name for name in dict.fromkeys([*named.values(), *teachers.values()]) if name != flags.hf_model]
        # A checkpoint or a server has no config to read, so a model like the policy stands for it.
        sources = {name: name if name in job.models else flags.hf_model for name in (flags.hf_model, *others) if name}
        folders = {name: self._start.with_name(f"other-{n}") for n, name in enumerate(others, 1)}
        folders[flags.hf_model] = self._start
        scoring = dict.fromkeys(name for each in job.environments for name in each.classifiers)
        classifiers = {name: str(self._start.with_name(f"classifier-{n}")) for n, name in enumerate(scoring, 1)}

        def write() -> None:
            for seed, (name, source) in enumerate(sources.items()):
                if source:
                    models.write_small(models.read_config(source, flags), self._small.shape, seed, folders[name])
            for name, folder in classifiers.items():
                models.write_small_classifier(name, Path(folder))

        self._call("models", write)
        if not flags.hf_model:
            checkpoint = self._random_checkpoint()
            command = command.with_values(pretrained_checkpoint=checkpoint)
            folders |= {name: checkpoint for name, source in sources.items() if not source}
        command = command.with_values(**{argument: folders[name] for argument, name in named.items()})
        if flags.rl_lora_rank:
            is_adapter = flags.rl_lora_export == "adapter" and measures.has_peft()
            command = command.with_values(rl_lora_export="adapter" if is_adapter else "merged")
        if flags.rl_replay_rollouts and not flags.skip_train:
            command = command.with_values(rl_replay_rollouts=self._call("replay", self._shorten_the_replay))
        return command, StandIns({env_id: str(folders[name]) for env_id, name in teachers.items()}, classifiers)

    def _random_checkpoint(self) -> Path:
        """Megatron initialises it. A reference could not be built again from weights that were never saved."""
        line = {"prompt_tokens": [0], "response_tokens": [1, 2], "reward": 0.0}
        count = self._small.replicas * self._flags.micro_batch_size
        recorded.write(self._folder / "any-rollouts", 1, [line | {"group": group} for group in range(count)])
        command = self._replaying(self._small.command, "sft", self._folder / "any-rollouts", count, 1)
        command = command.without(["moe_enable_routing_replay", "rl_keep_sampling_mask"])
        run = self._launch("start", command, self._small.trainers, "--train-iters 1 --lr 0 --no-save-optim")
        return run.folder / "checkpoints"

    def _shorten_the_replay(self) -> Path:
        files, folder = find_files(Path(self._flags.rl_replay_rollouts)), self._folder / "replayed"
        sampled = self._small.prompts * (2 if (self._flags.rl_oversample_factor or 1) > 1 else 1)
        for number in range(ROLLOUT_BATCHES):
            rollouts = recorded.shortened(recorded.read(files[number % len(files)], sampled, self._small.group_size))
            rollouts = [each | {"routes": None, "policy_versions": None} for each in rollouts]
            if (
                self._flags.hf_model
            ):  # the recorded ones are the real model's, against which every ratio would be clipped
                rollouts = recorded.with_logprobs(rollouts, self._start, self._temperature)
            else:
                rollouts = [each | {"logprobs": [0.0] * len(each["response_tokens"])} for each in rollouts]
            recorded.write(folder, number + 1, rollouts)
        return folder

    def _list_differences(self) -> None:
        job, flags, small, report = self._job, self._flags, self._small, self._report
        environments = job.environments
        report.changed += [
            f"every model is random and in float32, with {small.shape.layers} narrow layers for the policy's "
            f"{flags.num_layers}, and more stop tokens; {_count(small.ranks, 'rank')} for {job.ranks}",
            ", ".join(changes(job.command, small)),
        ]
        if flags.rl_replay_rollouts:
            report.changed.append("a few of the recorded rollouts are replayed, cut short and with random rewards")
        elif flags.generates and job.learns_from != "demonstrations":
            report.changed.append("a coin's toss is added to each reward and says what is correct, so that groups vary")
        if len({each.weight for each in environments if each.weight}) > 1:
            report.changed.append("the environments have equal weights")
        report.untried += [f"{what}: {' '.join(words)}" for what, words in small.left_out.items()]
        conditional = {
            f"continuing from {job.continues}": job.continues,
            "data parallelism": small.replicas == 1 < job.replicas,
            "judges in training: each was asked one question": any(each.has_judge for each in environments),
            "the classifiers' own weights, devices and servers": any(each.classifiers for each in environments),
            "the servers of the environments' teachers": any("://" in (each.teacher or "") for each in environments),
            "an export of the adapters alone, which needs peft to load": flags.rl_lora_rank and not measures.has_peft(),
            "the real weights, and what a GPU adds by default: bf16, its kernels, CUDA graphs, NCCL, its memory": True,
        }
        report.untried += [what for what, holds in conditional.items() if holds]

    def _train_twice(self) -> tuple[Run, Run]:
        """The first attempt takes every step, and is killed in its last save. So the second takes the last again."""
        small, folder = self._small, self._folder / "run"
        self._report.begin(f"training for {self._total} steps on {_count(small.ranks, 'rank')}, until a SIGKILL")
        unsaved = CheckpointFolder(folder / "checkpoints").staging(self._total)
        self._launch("run", self._command, small.ranks, killed_at=unsaved)
        whole = self._folder / "unbroken"
        shutil.copytree(folder, whole, ignore=shutil.ignore_patterns("checkpoints"), copy_function=_link_weights)
        shutil.rmtree(folder / "output")
        self._report.begin("running the same command again")
        return Run(whole, 0), self._launch("run", self._command, small.ranks)

    def _steps(self, run: Run) -> None:
        steps = [line for line in measures.lines_of(run) if line["iteration"] > 0]
        found = [Measure("steps in metrics.jsonl", len(steps), self._total, self._total)]
        if not self._flags.rl_rollout_only:
            found.append(
                Measure("steps whose loss or gradient is not finite", sum(map(_is_not_finite, steps)), at_most=0)
            )
        updates = sum(bool(line.get("grad_norm")) for line in steps)
        if self._flags.clip_grad and not (updates or self._flags.rl_rollout_only):
            self._report.warn("no step of the rehearsal had a gradient, though its rewards were drawn at random")
        what = (
            "only sampled" if self._flags.rl_rollout_only else f"{self._flags.rl_algorithm}, {updates} with a gradient"
        )
        self._report.add("steps", f"{_count(len(steps), 'step')}: {what}", measures=[m for m in found if not m.holds])

    def _evaluations(self, run: Run) -> None:
        lines = [line for line in measures.lines_of(run) if any(name.startswith("eval/") for name in line)]
        if not lines:
            self._report.add("evaluation", skipped="the job evaluates nothing")
            return
        names = sorted({name.split("/")[1] for name in lines[-1] if name.startswith("eval/") and name.count("/") > 1})
        steps = " and ".join(str(line["iteration"]) for line in lines)
        self._report.add("evaluation", f"{', '.join(names)}, at step {steps}")

    def _resumption(self, whole: Run, resumed: Run) -> None:
        flags, done = self._flags, self._saved
        goes_on = f"continuing from the checkpoint of step {done}," in resumed.output
        text = f"killed while it saved step {self._total}, and continued from step {done}"
        if not goes_on:
            self._report.fail("resume", f"the run in {resumed.folder} did not continue from step {done}")
            return
        is_exact = all(each.is_one_turn for each in self._job.environments) and not flags.rl_generator_ranks
        lags = flags.rl_generation_lag or flags.rl_partial_rollouts or flags.rl_max_inflight_requests
        same_tokens = measures.same_rollouts(whole, resumed, done, ("prompt_tokens", "response_tokens"))
        obstacles = {
            "a generation lag samples from other weights after a restart": lags,
            "--no-save-optim starts a new optimizer": flags.no_save_optim,
            "episodes that wait for tools or servers need not repeat": not (is_exact or same_tokens),
            "the rewards do not repeat": same_tokens and not measures.same_rollouts(whole, resumed, done, ("reward",)),
        }
        if obstacle := next(filter(obstacles.get, obstacles), None):
            self._report.add("resume", text, f"not compared with the unbroken run, as {obstacle}")
            return
        limit = 0.0 if is_exact else measures.TOLERANCE.resume
        same = Measure("rollout batches that differ from the unbroken run's", not same_tokens, at_most=0)
        compare = functools.partial(measures.resumption, whole, resumed, done, self._total, limit)
        self._check("resume", [text], lambda: [same, *compare()])

    def _against_transformers(self, run: Run) -> None:
        flags, start, temperature = self._flags, self._start, self._temperature
        samples = flags.generates and self._job.learns_from != "demonstrations" and not flags.rl_replay_rollouts
        sampler = functools.partial(measures.sampler, run, start, temperature) if samples and flags.hf_model else list
        if flags.rl_rollout_only:
            self._check("log-probs", [], sampler)
            return
        self._report.begin("taking one step on the first rollouts, for its gradient")
        replayed, is_grpo = self._folder / "first-rollouts", self._small.group_size > 1
        groups, rollouts = self._call("first-rollouts-output", self._write_first_rollouts, run, replayed)
        command = self._replaying(self._command, "grpo" if is_grpo else "sft", replayed, groups, rollouts // groups)
        if not flags.hf_model:  # without clipping, no norm is measured
            command = command.with_values(lr=0.0)
        step = DESCENT if flags.hf_model else "--train-iters 1 --no-save-optim"
        descent = self._launch("gradient", command, self._small.trainers, step)
        loss = "GRPO's loss, with random rewards" if is_grpo else "the cross-entropy"
        about = [f"of {loss}, on {rollouts} of the job's rollouts, in its layout"]
        if flags.hf_model:
            self._report.begin("comparing with transformers")
            self._check("log-probs", [], lambda: [*sampler(), *measures.trainer(descent)])
            self._check("gradient", about, lambda: measures.gradient(descent, start, replayed, is_grpo, temperature))
            self._check("export", [], lambda: measures.export(run, start, self._saved, temperature))
            return
        self._report.untried.append("transformers and an export, which need --hf-model")
        if samples:
            self._check("log-probs", [], lambda: measures.sampler_against_trainer(descent))
        if self._small.trainers == 1:
            self._report.add("gradient", skipped="there is neither transformers nor another layout to compare with")
            return
        command = command.without(filter(_ON_ONE_RANK.search, command.arguments))
        if pattern := self._small.layer_pattern:
            command = command.with_values(hybrid_layer_pattern=pattern)
        alone = self._launch("gradient-alone", command, 1, step)
        self._check("gradient", about, lambda: measures.gradient_norms(descent, alone))

    def _write_first_rollouts(self, run: Run, folder: Path) -> tuple[int, int]:
        """Returns the numbers of groups and rollouts."""
        first = measures.rollouts_after(run, 0)
        rollouts = recorded.shortened(first)
        if self._flags.hf_model:
            rollouts = recorded.with_logprobs(rollouts, self._start, self._temperature)
        else:
            rollouts = [each | {"logprobs": own["logprobs"]} for each, own in zip(rollouts, first, strict=True)]
        recorded.write(folder, 1, rollouts)
        return len({each["group"] for each in rollouts}), len(rollouts)

    def _replaying(self, command: Command, algorithm: str, folder: Path, groups: int, group_size: int) -> Command:
        of_algorithms = {flag.argument for flag in BUILT_IN_FLAGS} | own_arguments(self._flags)
        dropped = [
            *filter(_NOT_FOR_A_REPLAY.search, command.arguments),
            *of_algorithms,
            *weights_arguments(self._flags),
        ]
        unit = self._small.replicas * min(2, self._flags.micro_batch_size)
        return command.without(dropped).with_values(
            rl_algorithm=algorithm,
            rl_replay_rollouts=folder,
            inference_max_seq_length=self._flags.inference_max_seq_length,
            grpo_prompts_per_step=-(-groups // unit) * unit,
            grpo_group_size=group_size,
            grpo_iterations=1,
            grpo_kl_beta=0.0 if algorithm == "grpo" else None,
            rl_default_temperature=self._temperature,
            lr_decay_style="constant",
            weight_decay=0.0,
        )

    def _launch(self, name: str, command: Command, ranks: int, more: str = "", killed_at: Path | None = None) -> Run:
        folder = self._folder / name
        (folder / "output").mkdir(parents=True)
        is_the_job = name == "run"

        def before() -> None:
            if is_the_job:
                self._stand_ins.install()
            if killed_at is not None:
                sys.addaudithook(functools.partial(_kill_at_the_commit, str(killed_at)))

        def show(line: str) -> None:
            if is_the_job and (progress := _PROGRESS.match(line)):
                print(f"{'':8}{progress[0]}", flush=True)
            elif is_the_job and line.startswith("warning: ") and "could not be scored" in line:
                self._report.warn(
                    f"of the random model's responses, {re.sub(r'^.*scored: ', 'some could not be scored: ', line)}"
                )

        words = ["train", *command.words(), *more.split(), f"--rl-output-dir={folder}"]
        run = Run(folder, self._forks.launch(ranks, before, show, words, folder / "output"))
        if killed_at is None or run.status != -signal.SIGKILL or not killed_at.exists():
            if run.status == 2:
                raise UserError(f"{stated_error(run.output)} (in the shrunken run, whose files are in {folder})")
            run.check()
            if killed_at is not None:
                raise RunFailed(f"the run in {folder} ended before it saved step {self._total}")
        return run

    def _call[T](self, name: str, function: Callable[..., T], *arguments: object) -> T:
        def quietly() -> T:
            transformers.logging.disable_progress_bar()
            return function(*arguments)

        return self._forks.call(self._folder / "output" / name, quietly)

    def _check(self, check: str, lines: list[str], measure: Callable[[], Iterable[Measure]]) -> None:
        def measured() -> list[Measure] | str:
            try:
                return list(measure()) or "there is nothing to compare them with"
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


def _kill_at_the_commit(staging: str, event: str, arguments: tuple[object, ...]) -> None:
    """A checkpoint counts once that folder is renamed, so this leaves all of its files and none of its standing."""
    if event == "os.rename" and str(arguments[0]) == staging:
        os.kill(os.getpid(), signal.SIGKILL)


def _link_weights(source: str, target: str) -> None:
    """A continued run moves old exports aside, and writes other files in place."""
    (os.link if source.endswith(".safetensors") else shutil.copy)(source, target)


def _is_not_finite(line: dict[str, object]) -> bool:
    return any(name in line and line[name] is None for name in ("lm loss", "grad_norm"))


def _reword(names: dict[str, str], text: str) -> str:
    for outline in sorted(names, key=len, reverse=True):
        text = text.replace(outline, names[outline])
    return text


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
