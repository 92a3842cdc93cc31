"""Proposing layouts: training's first, and then generation's for the best of those."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from megatron_rl.config import layout
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint.phases import GENERATION
from megatron_rl.config.footprint.remedies import Values
from megatron_rl.errors import UserError
from megatron_rl.planning.plan import Plan, Planner

_OF_A_LAYOUT = re.compile(r"_parallel_size$|pipeline|^rl_generator_ranks$")
_LAG = {"rl_partial_rollouts": True, "rl_inference_logprobs_is_correction": True}
_ASKS_FOR_A_LAG = ("rl_partial_rollouts", "rl_generation_lag", "rl_max_inflight_requests")
_MOST_STAGES, _MOST_SHARDS, _MOST_EXPERT_RANKS = 16, 8, 64
_GENERATING_SHARES = (0.25, 0.5, 0.75)
_REFINED, _MOST_REFINED, _ON_SHARED_RANKS = 3, 6, 2


def has_layout(flags: Flags) -> bool:
    return any(map(_OF_A_LAYOUT.search, flags.given))


def adds_a_lag(plan: Plan) -> bool:
    return bool(_LAG.keys() & plan.added.keys())


def propose(planner: Planner) -> list[Plan]:
    """The best on shared ranks, and then the best with generator ranks. If none fits, the one that comes closest."""
    flags, refusals = planner.flags, Counter[str]()
    shared = _best(planner, flags.world_size, {}, refusals)
    if not shared:
        raise UserError(f"no layout suits {flags.world_size} GPUs; most often, {refusals.most_common(1)[0][0]}")
    apart = []
    if layout.uses_engine(shared[0].job.flags) and shared[0].job.models.trains:
        lag = {} if any(name in flags.given for name in _ASKS_FOR_A_LAG) else _LAG
        lag = {name: value for name, value in lag.items() if name not in flags.given}
        for count in _generator_counts(flags.world_size, planner.node.gpus):
            apart += _best(planner, flags.world_size - count, {"rl_generator_ranks": count, **lag}, refusals)[:1]
    found = [*shared[:_ON_SHARED_RANKS], *sorted(apart, key=_rank)[:1]]
    fitting = sorted((plan for plan in found if plan.fits), key=lambda plan: (adds_a_lag(plan), _rank(plan)))
    return fitting or shared[:1]


def _rank(plan: Plan) -> tuple[bool, float]:
    return not plan.fits, plan.time.total if plan.fits else plan.footprint.fullest.needed


def _best(planner: Planner, trainers: int, more: Values, refusals: Counter[str]) -> list[Plan]:
    """One for each of a few layouts of training, the best first."""

    def planned(candidates: Iterable[Values]) -> Iterator[Plan]:
        for added in candidates:
            try:
                yield planner.plan(added)
            except UserError as error:
                refusals[str(error)] += 1

    def by_training(plan: Plan) -> tuple[bool, float]:
        if not plan.job.models.trains:
            return _rank(plan)
        needed = max((each.needed for each in plan.footprint.phases if each.name != GENERATION), default=0.0)
        return (False, plan.time.training) if needed <= plan.footprint.usable else (True, needed)

    candidates = ({**own, **more} for own in _training_layouts(planner.flags, trainers, planner.node.gpus))
    best: list[Plan] = []
    for plan in sorted(planned(candidates), key=by_training)[:_MOST_REFINED]:
        if sum(each.fits for each in best) == _REFINED:
            break
        others = ({**plan.added, **own} for own in _generation_layouts(plan.job.flags, planner.node.gpus))
        for each in sorted([plan, *planned(others)], key=_rank):
            try:
                planner.check_with_megatron(each.added)
            except UserError as error:
                refusals[str(error)] += 1
            else:
                best.append(each)
                break
    return sorted(best, key=_rank)


def _generator_counts(gpus: int, on_a_node: int) -> list[int]:
    unit = on_a_node if gpus >= 2 * on_a_node else 1
    return sorted({round(gpus * share / unit) * unit for share in _GENERATING_SHARES} - {0, gpus})


def _powers_of_two(most: int, dividing: int) -> list[int]:
    return [2**power for power in range(most.bit_length()) if dividing % 2**power == 0]


def _training_layouts(flags: Flags, ranks: int, on_a_node: int) -> Iterator[Values]:
    counts = [count for count in range(1, min(_MOST_STAGES, flags.num_layers) + 1) if ranks % count == 0]
    for stages, tensor in itertools.product(counts, _powers_of_two(on_a_node, ranks)):
        if ranks % (stages * tensor) or (uneven := _ends(flags.num_layers, stages)) is None:
            continue
        experts = _powers_of_two(_MOST_EXPERT_RANKS, ranks // stages) if flags.num_experts else [1]
        most_shards = 1 if flags.skip_train or flags.rl_rollout_only else _MOST_SHARDS
        # Few ranks for experts only add copies of them.
        for shards, expert in itertools.product(_powers_of_two(most_shards, ranks // stages // tensor), experts[-4:]):
            sizes = {"tensor_model": tensor, "pipeline_model": stages, "context": shards, "expert_model": expert}
            values = {f"{name}_parallel_size": size for name, size in sizes.items() if size > 1} | uneven
            values |= {"expert_tensor_parallel_size": 1} if flags.num_experts and tensor > 1 else {}
            switches = {"sequence_parallel": tensor > 1, "use_distributed_optimizer": ranks > stages * tensor}
            yield values | {name: True for name, is_on in switches.items() if is_on and name not in flags.given}


def _ends(layers: int, stages: int) -> dict[str, int] | None:
    """Where the stages cannot be even, the two that hold the embedding and the head get fewer layers."""
    if layers % stages == 0:
        return {}
    left = layers - (stages - 2) * -(-layers // stages)
    first, last = left // 2, left - left // 2
    return {"decoder_first_pipeline_num_layers": first, "decoder_last_pipeline_num_layers": last} if first > 0 else None


def _generation_layouts(flags: Flags, on_a_node: int) -> Iterator[Values]:
    if not layout.uses_engine(flags):
        return
    ranks = flags.rl_generator_ranks or flags.world_size
    experts = _powers_of_two(_MOST_EXPERT_RANKS, ranks)[-4:] if flags.num_experts else [None]
    for tensor, expert in itertools.product(_powers_of_two(on_a_node, ranks), experts):
        sizes = {"tensor": tensor, "pipeline": 1, "expert": expert, "expert_tensor": expert and 1}
        yield {f"rl_inference_{name}_model_parallel_size": size for name, size in sizes.items() if size}
