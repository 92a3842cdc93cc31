"""The environment file in a run: whether anything is generated, how long an epoch is, and the conversations."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from megatron_rl.algorithms import Algorithm
from megatron_rl.algorithms.filters import GroupFilter
from megatron_rl.config import sizes
from megatron_rl.config.flags import Flags
from megatron_rl.config.start import Start
from megatron_rl.envs import DatasetAgent, SFTAgent
from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import open_environments, read_environments
from megatron_rl.envs.mix import Entry, Mix
from megatron_rl.errors import UserError
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.rollouts.demonstrations import Demonstrations


class EnvironmentFile:
    """It is read and opened once, and as late as can be: most mistakes in flags are found sooner than a dataset."""

    adapt: ClassVar[Callable[[Entry], Entry] | None] = None
    """Set in a rehearsal's processes, which put stand-ins in place of the models that the file names."""

    def __init__(self, flags: Flags, kind: type[Algorithm]) -> None:
        self._path, self._signal = flags.langrl_env_config and Path(flags.langrl_env_config), kind.learns_from
        self._opened: list[Entry] | None = None

    @functools.cached_property
    def entries(self) -> list[Entry]:
        entries = read_environments(self._path, self._signal) if self._path else []
        return list(map(EnvironmentFile.adapt, entries)) if EnvironmentFile.adapt else entries

    def opened(self, flags: Flags, tokenizer: PromptTokenizer | None) -> list[Entry]:
        if self._opened is None:
            context = Context(tokenizer, flags.inference_max_seq_length, flags.warn)
            self._opened = open_environments(self._path, self.entries, context, flags.skip_train)
        return self._opened


def sampled(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not isinstance(entry.agent, SFTAgent)]


def resolve_supervised(flags: Flags, entries: list[Entry]) -> Flags:
    """For SFT itself, which needs an engine only for environments that are evaluated."""
    if flags.rl_rollout_only:
        raise UserError(f"--rl-algorithm {flags.rl_algorithm} samples nothing to collect; remove --rl-rollout-only")
    flags = flags.with_values(generates=bool(sampled(entries)))
    if flags.rl_replay_rollouts:
        return flags
    if flags.grpo_group_size != 1:
        raise UserError("a conversation is read once, so a group has one; remove --grpo-group-size")
    return flags.with_defaults(grpo_prompts_per_step=flags.global_batch_size or flags.grpo_prompts_per_step)


def resolve_epochs(flags: Flags, start: Start, kind: type[Algorithm], entries: list[Entry]) -> Flags:
    """An epoch is the rows of all the datasets that are trained on. The last rollout batch is filled from the next."""
    if name := flags.first_changed(["train_iters", "train_samples", "rl_replay_rollouts"]):
        raise UserError(f"--rl-epochs does not go with {flags.given[name]}; remove one of them")
    own = entries if kind.learns_from == "demonstrations" else sampled(entries)
    rows = 0
    for agent in (entry.agent for entry in own if entry.weight > 0):
        if not isinstance(agent, DatasetAgent) or agent.training is None:
            raise UserError(f"{agent.env_id} has no dataset, and so no epochs; replace --rl-epochs with --train-iters")
        rows += len(agent.epoch_rows)
    prompts = flags.grpo_prompts_per_step
    drawn = GroupFilter(oversample=flags.rl_oversample_factor or 1).prompts_per_round(prompts)
    steps = sizes.rollout_batch_of(flags).steps_per_rollout_batch
    left, done = flags.rl_epochs * rows, 0
    if start.is_own and start.state is not None:  # earlier rollout batches may have had another size
        position = start.state.position
        left -= sum((position.prompts or {}).get(entry.agent.env_id, 0) for entry in own)
        done = start.iteration if position.began_at is None else position.began_at
    return flags.with_values(train_iters=done + max(0 if done else 1, math.ceil(round(left / drawn, 6))) * steps)


def demonstrations_of(flags: Flags, algorithm: Algorithm, entries: list[Entry], held_out: int) -> Demonstrations | None:
    """Beside sampled prompts, conversations come in addition, in the proportion of the entries' weights.

    There is at least one for each mini-batch, or some steps would lack the term.
    """
    if not (own := [entry for entry in entries if isinstance(entry.agent, SFTAgent)]):
        return None
    if flags.moe_enable_routing_replay:
        raise UserError("conversations have no routes to replay; remove --moe-enable-routing-replay")
    if flags.rl_rollout_only:
        flags.warn(f"{own[0].agent.env_id} has conversations, which are not used with --rl-rollout-only")
        return None
    rows, trained = flags.grpo_prompts_per_step, [entry.weight for entry in own if entry.weight > 0]
    if algorithm.learns_from != "demonstrations":
        others = sum(entry.weight for entry in sampled(entries))
        if trained and not (others or flags.rl_replay_rollouts):
            raise UserError("there are only conversations to train on; pass --rl-algorithm sft, or add prompts")
        rows = max(len(trained), sizes.rollout_batch_of(flags).batches, round(rows * sum(trained) / (others or 1)))
    elif not (trained or flags.rl_replay_rollouts or flags.skip_train):
        raise UserError(f"{flags.langrl_env_config} has only evaluation_only entries; add one to train on")
    mix = Mix(own, rows, flags.seed)
    return Demonstrations(mix, mix.eval_prompts(held_out))
