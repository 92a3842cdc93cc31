"""Comparing this command with the checkpoint's: what is refused, what is logged, and where the run goes on."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path

from megatron_rl.config.algorithm import own_arguments
from megatron_rl.config.flags import Flags
from megatron_rl.config.identity import (
    ORDER,
    REPLAY,
    as_stored,
    changes_the_rollouts,
    changes_the_weights,
    weights_digest,
)
from megatron_rl.config.start import Start
from megatron_rl.digests import digest
from megatron_rl.envs.mix import Mix
from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.rollouts.data_cursor import Continuation, Schedule
from megatron_rl.storage.bank import BankSettings
from megatron_rl.storage.checkpoints import RUN_FILE, STATE, iteration_name
from megatron_rl.storage.files import Damaged, read_json, write_json
from megatron_rl.storage.state import Identity, Position

type Changes = dict[str, tuple[object, object]]
"""By name, the checkpoint's value and this command's."""


def compare(flags: Flags, start: Start, now: Identity) -> Changes:
    if start.state is None:
        return {}
    then = start.state.identity
    models = _changes({role: then.models.get(role, own) for role, own in now.models.items()}, now.models)
    architecture = _changes(now.architecture | then.architecture, then.architecture | now.architecture)
    causes = [f"its {name} was {old}, and is now {new}" for name, (old, new) in architecture.items()]
    causes += [f"its {role} differs" for role in ("starting model", "tokenizer") if role in models]
    if causes:
        raise UserError(
            f"the run in {start.resumes} has another model: {causes[0]}; give the model that it started from, "
            "or start a new run in another --rl-output-dir"
        )
    data = {f"{name}: data" if name != REPLAY else name: pair for name, pair in _changes(then.data, now.data).items()}
    defaults = as_stored(flags.defaults)
    changes = models | data | _changes(defaults | then.settings, defaults | now.settings)
    fixed = [*models, *data, *changes.keys() & {"rl_rollout_only"}]
    if start.is_own and fixed:
        name = fixed[0]
        raise UserError(
            f"the run in {start.resumes} cannot continue, as {_described(name, *changes[name])}; restore that, or "
            f"branch with --load {start.resumes} and a new --rl-output-dir"
        )
    return changes


def describe_changes(changes: Changes) -> list[str]:
    about_the_start = ("ckpt_step", "finetune", "no_load_optim", "no_load_rng")
    return [_described(name, *pair) for name, pair in changes.items() if name not in about_the_start]


def find_position(flags: Flags, start: Start, changes: Changes, schedule: Schedule, mix: Mix | None) -> Position:
    iteration = start.iteration if flags.override_ckpt_iteration is None else flags.override_ckpt_iteration
    if start.state is None or iteration != start.iteration:
        return Position(iteration // schedule.steps_per_rollout_batch)
    position = start.state.position
    if mix is not None:  # other data is read from its beginning
        drawn = {
            env_id: count for env_id, count in (position.prompts or {}).items() if f"{env_id}: data" not in changes
        }
        mix.continue_at(position.collection, drawn)
        backlogs = {name: getattr(position, name).only(drawn) for name in ("backlog", "next_backlog")}
        position = dataclasses.replace(position, **backlogs)
        for env_id in (env_id for env_id in drawn if f"{env_id}: {ORDER}" in changes):
            flags.warn(f"other rows of {env_id} fit now, so in this epoch some may repeat or be missed")
    # With such a term, rollouts without an advantage are trained on too, and no old log-probs were taken for them.
    has_new_term = any(
        name in changes and not changes[name][0] for name in ("grpo_kl_beta", "grpo_entropy_term_weight")
    )
    has_other_rollouts = any(map(changes_the_rollouts, changes)) or changes.keys() & own_arguments(flags)
    if position.began_at is not None and (has_new_term or has_other_rollouts):
        flags.warn("the checkpoint's unfinished rollout batch does not fit the changes, and is sampled again")
        return Position(position.collection, backlog=position.backlog)
    return position.at(iteration, schedule.steps_per_rollout_batch)


def register_run(flags: Flags, start: Start, identity: Identity, changes: Changes) -> JsonObject:
    """Rank 0 writes `run.json` when a folder is first used. Returns its content."""
    path, settings = Path(flags.save) / RUN_FILE, _settings_digest(flags, identity)
    try:
        record = read_json(path)
    except Damaged as damage:
        raise UserError(f"{damage}; restore it from a copy, or remove it for new W&B and rollout bank ids") from None
    is_branch = start.resumes is not None and not start.is_own
    origin = (
        digest([weights_digest(start.resumes, start.iteration or None), flags.no_load_optim]) if is_branch else None
    )
    # A folder without a checkpoint may start over as another run.
    if record is None or (not start.is_own and (record.get("settings"), record.get("origin")) != (settings, origin)):
        run = os.urandom(4).hex()
        # Megatron names W&B runs after the experiment, which would merge a branch into its original.
        name = re.sub(r"[^\w.-]", "-", flags.wandb_exp_name or "run")[:100]
        record = {
            "id": record["id"] if record and "id" in record else run,
            "wandb_run_id": None if start.is_own and start.state is None else f"{name}-{run}",
            "settings": settings,
            "origin": origin,
        }
        if is_branch:
            record["branched_from"] = {
                "checkpoints": start.resumes,
                "step": start.iteration,
                "changes": describe_changes(changes),
            }
        write_json(path, record)
    return record


def resolve_continuation(
    flags: Flags, start: Start, identity: Identity, position: Position, run: JsonObject
) -> Continuation:
    bank, unfinished = None, None
    if flags.rl_durable_rollout_bank and flags.generates and not (flags.rl_replay_rollouts or flags.skip_train):
        folder = Path(flags.rl_rollout_bank_dir or Path(flags.save) / "rollout_bank") / run.get("id", "run")
        key = digest([_settings_digest(flags, identity), run.get("origin")])
        repeats_steps = flags.rl_rollout_only or not (start.is_own and flags.no_load_optim)
        bank = BankSettings(folder, key, flags.rl_rollout_bank_max_bytes, repeats_steps)
    if position.began_at is not None and start.state is not None and start.resumes:
        unfinished = Path(start.resumes) / iteration_name(start.iteration) / STATE, start.state.collection_files
    return Continuation(identity, position, unfinished, bank)


def _settings_digest(flags: Flags, identity: Identity) -> str:
    """Equal for two commands that take the same steps."""
    defaults = as_stored(flags.defaults)
    chosen = {name: value for name, value in identity.settings.items() if value != defaults.get(name)}
    own = own_arguments(flags)  # their names say nothing of what they change
    relevant = sorted((name, value) for name, value in chosen.items() if name in own or changes_the_weights(name))
    return digest([relevant, identity.models, identity.data])


def _changes(old: Mapping[str, object], new: Mapping[str, object]) -> Changes:
    return {name: (old.get(name), new.get(name)) for name in {**old, **new} if old.get(name) != new.get(name)}


def _described(name: str, old: object, new: object) -> str:
    env_id, _, key = name.rpartition(": ")
    if env_id and key != "weight":
        return (
            f"the {key} of environment {env_id} {'is new' if old is None else 'is gone' if new is None else 'changed'}"
        )
    if env_id:
        return f"the weight of environment {env_id} changed from {old} to {new}"
    if name in ("reference", REPLAY) or name.endswith(" model"):
        return f"the {name.removeprefix('the ')} changed"
    return f"--{name.replace('_', '-')} changed from {old} to {new}"
