"""A plan as text, as JSON and as a config file."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint import parameters, shapes
from megatron_rl.config.footprint.phases import GENERATION, Phase
from megatron_rl.config.footprint.remedies import Remedy
from megatron_rl.jsonl import JsonObject
from megatron_rl.planning.plan import Plan
from megatron_rl.planning.search import adds_a_lag
from megatron_rl.planning.step_time import assumptions
from megatron_rl.storage.files import write_atomically

_SHORT = {"TP": "tensor_model", "PP": "pipeline_model", "CP": "context", "EP": "expert_model"}
_LAG_NOTE = "it adds a lag, so it trains on rollouts from older weights"
_MOST_REMEDIES = 5


def _gb(size: float) -> float:
    return float(f"{size / 1e9:.6g}")


def _sizes(flags: Flags) -> str:
    sizes = {name: flags[f"{kind}_parallel_size"] for name, kind in _SHORT.items()}
    return " ".join(
        [*(f"{name}{size}" for name, size in sizes.items() if size > 1), f"DP{layout.count_replicas(flags)}"]
    )


def describe_layout(flags: Flags) -> str:
    if (generation := layout.generation_sizes(flags)) is None or _sizes(generation) == _sizes(flags):
        return _sizes(flags) + (", and as many generator ranks" if flags.rl_generator_ranks else "")
    where = f" on {flags.rl_generator_ranks} generator ranks" if flags.rl_generator_ranks else ""
    return f"{_sizes(flags)}; generation {_sizes(generation)}{where}"


def as_json(plan: Plan, remedies: Sequence[Remedy] = ()) -> JsonObject:
    flags, footprint, time = plan.job.flags, plan.footprint, plan.time
    whole, cache = parameters.of_whole_model(flags), None
    if footprint.cache is not None:
        tokens, longest = footprint.cache.tokens(footprint.cache_bytes), flags.inference_max_seq_length
        cache = {
            "gb": _gb(footprint.cache_bytes),
            "tokens": tokens,
            "requests": footprint.cache.requests(footprint.cache_bytes),
            "request_tokens": longest,
            "slots": footprint.cache.slots,
            "engines": layout.count_replicas(footprint.cache.generation),
        }
    return {
        "parameters": round(whole.total),
        "active_parameters": round(parameters.active(flags, whole)),
        "peak_gb": _gb(max(phase.total for phase in footprint.phases)),
        "needed_gb": _gb(footprint.fullest.needed),
        "usable_gb": _gb(footprint.usable),
        "fits": plan.fits,
        "layout": describe_layout(flags),
        "flags": dict(plan.added),
        "phases": [
            {
                "name": phase.name,
                "stage": phase.stage,
                "on_generator_ranks": phase.is_on_generator_ranks,
                "gb": _gb(phase.total),
                "parts": {name: _gb(size) for name, size in phase.parts.items()},
            }
            for phase in footprint.phases
        ],
        "host_gb": _gb(sum(plan.host.values())),
        "host_parts": {name: _gb(size) for name, size in plan.host.items()},
        "kv_cache": cache,
        "bin_tokens": flags.seq_length,
        "defaults": [*flags.notices.memory, *flags.notices.skipped_defaults],
        "step_seconds": round(time.total, 3),
        "seconds": {name: round(getattr(time, name), 3) for name in ("generation", "training", "exchange")},
        "assumptions": assumptions(plan.lengths, plan.node),
        "remedies": [{"change": each.words, "needed_gb": _gb(each.needed)} for each in remedies[:_MOST_REMEDIES]],
    }


def as_text(plan: Plan, remedies: Sequence[Remedy], model: str) -> Iterator[str]:
    flags, node, facts = plan.job.flags, plan.node, as_json(plan, remedies)
    active = f", {_count(facts['active_parameters'])} of them active" if flags.num_experts else ""
    yield f"model     {model}: {_count(facts['parameters'])} parameters{active}"
    gpus = layout.count_launched(flags)
    room = f"{facts['usable_gb']:.1f} of {node.gpu.memory_gb:g} GB"
    yield f"GPUs      {gpus} × {node.gpu.name}, each with {room} for tensors"
    yield f"layout    {facts['layout']}"
    yield from _labelled("defaults", facts["defaults"])
    yield from ["", *_table(plan), ""]
    if cache := facts["kv_cache"]:
        yield (
            f"KV cache  holds {cache['requests']} of an engine's {cache['slots']} requests at their full "
            f"{cache['request_tokens']} tokens"
        )
    parts = ", ".join(f"{name} {size:.3g}" for name, size in facts["host_parts"].items())
    yield f"host      {facts['host_gb']:.0f} of a node's {node.host_gb:g} GB: {parts}"
    times = ", ".join(
        f"{name} {seconds:.2g}" if seconds < 10 else f"{name} {seconds:.0f}"
        for name, seconds in facts["seconds"].items()
        if seconds
    )
    yield f"time      roughly {_seconds(plan.time.total)} a rollout batch ({times}), assuming"
    yield from _labelled("", facts["assumptions"])
    fullest = plan.footprint.fullest
    need = f"it needs {fullest.needed / 1e9:.1f} of {facts['usable_gb']:.1f} GB in {fullest.name}"
    if plan.footprint.fits and not plan.fits:
        need = f"a node needs {facts['host_gb']:.0f} GB of host memory, and --host-gb is {node.host_gb:g}"
    yield from ["", f"{'fits' if plan.fits else 'does not fit'}: {need}"]
    yield from (f"  {each['needed_gb']:7.1f} GB with {each['change']}" for each in facts["remedies"])


def _labelled(label: str, lines: list[str]) -> Iterator[str]:
    return (f"{own:10}{line}" for own, line in zip(itertools.chain([label], itertools.repeat("")), lines, strict=False))


def _count(number: int) -> str:
    return f"{number / 1e9:.2f} billion" if number >= 1e9 else f"{number / 1e6:.3g} million"


def _seconds(seconds: float) -> str:
    return f"{float(f'{seconds:.2g}'):g} s"


def _table(plan: Plan) -> Iterator[str]:
    """A column for each phase. Of several pipeline stages, the first, the last and the fullest."""
    phases, last = plan.footprint.phases, len(shapes.stages_of(plan.job.flags)) - 1
    by_name = [list(own) for _, own in itertools.groupby(sorted(phases, key=lambda p: p.name), lambda p: p.name)]
    shown = [
        phase for own in by_name for phase in own if phase in (own[0], own[-1], max(own, key=lambda each: each.total))
    ]

    def place(phase: Phase) -> str:
        if phase.is_on_generator_ranks:
            return "own ranks" if sum(each.name == GENERATION for each in phases) == 1 else f"own, stage {phase.stage}"
        return f"stage {phase.stage}" if last else ""

    names = dict.fromkeys(name for phase in reversed(shown) for name in phase.parts)
    rows = [["GB on each GPU", *(phase.name for phase in shown)], ["", *map(place, shown)]]
    rows += [
        [name, *(f"{phase.parts[name] / 1e9:.2f}" if name in phase.parts else "" for phase in shown)] for name in names
    ]
    rows.append(["total", *(f"{phase.total / 1e9:.2f}" for phase in shown)])
    width = max(len(row[0]) for row in rows)
    return (f"{row[0]:{width}}{''.join(f'{cell:>14}' for cell in row[1:])}".rstrip() for row in rows if any(row))


def proposal_line(plan: Plan, file: Path) -> str:
    need, note = plan.footprint.fullest.needed / 1e9, f"; {_LAG_NOTE}" if adds_a_lag(plan) else ""
    return f"  {file}: {describe_layout(plan.job.flags)}; {need:.0f} GB, roughly {_seconds(plan.time.total)}{note}"


def write_proposal(plan: Plan, folder: Path) -> Path:
    """The user's flags with the proposal's. A file that says something else is never replaced."""
    flags = plan.job.flags
    gpus = layout.count_launched(flags)
    header = f"# For megatron-rl train --config, on {gpus} × {plan.node.gpu.name}: {describe_layout(flags)}.\n"
    header += f"# Unlike the command that was planned, {_LAG_NOTE}.\n" if adds_a_lag(plan) else ""
    settings = {key: value for key, value in flags.as_config.items() if not key.startswith("rl_dry_run")}
    content = (
        header + yaml.safe_dump({**settings, **plan.added}, sort_keys=False, allow_unicode=True, width=math.inf)
    ).encode()
    stem = _sizes(flags).lower().replace(" ", "-") + (
        f"-gen{flags.rl_generator_ranks}" if flags.rl_generator_ranks else ""
    )
    names = (folder / f"{stem}{f'.{number}' if number else ''}.yaml" for number in itertools.count())
    path = next(name for name in names if not name.exists() or name.read_bytes() == content)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return path
