"""From the flags and a model's config to a `Job`: the part of a run's set-up that a plan shares."""

import functools
from collections.abc import Iterator

import torch
from megatron.training.checkpointing import checkpoint_exists

from megatron_rl.algorithms import Algorithm
from megatron_rl.config import datasets, layout, models, sizes, teachers, vllm
from megatron_rl.config.algorithm import adopt_preset, build_algorithm, role
from megatron_rl.config.architectures import resolve_architecture
from megatron_rl.config.flags import Flags
from megatron_rl.config.footprint.phases import Job
from megatron_rl.config.footprint.resident import Models, Other
from megatron_rl.config.footprint.shapes import itemsize
from megatron_rl.config.generator_ranks import count_trainers, resolve_generator_ranks
from megatron_rl.config.graphs import fit_to_graphs, graphs_of
from megatron_rl.config.hybrid import resolve_hybrid
from megatron_rl.config.inference_layers import choose_inference_layers
from megatron_rl.config.layers import resolve_kernels, resolve_layers
from megatron_rl.config.lora import resolve_lora
from megatron_rl.config.memory import fit_to_memory, resolve_memory
from megatron_rl.config.recurrent_states import resolve_state_types
from megatron_rl.config.saved_optimizer import fit_optimizer
from megatron_rl.config.start import Start
from megatron_rl.config.support import check_flags
from megatron_rl.envs.mix import Entry
from megatron_rl.generation.megatron.graphs import Graphs
from megatron_rl.models.classifier import classifier_bytes
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.vision import VisionTower

_CONTEXT_BYTES = 0.6e9  # a classifier runs in a process of its own
_ANY_LENGTH = 10**9
"""Neither a run's length nor its learning rate bears on a plan, so it needs neither."""


def resolve_model(flags: Flags, start: Start) -> tuple[Flags, Graphs | None]:
    """Its layers, precision, optimizer, adapters and kernels, and what generates with it."""
    flags = resolve_state_types(resolve_architecture(resolve_hybrid(flags), start))
    flags = resolve_layers(flags, start)
    check_flags(flags)
    flags = fit_optimizer(flags, start.optimizer, start.resumes)
    flags = resolve_generator_ranks(resolve_lora(vllm.resolve_vllm(flags), start))
    models.check_image_flags(flags, start)
    # With a tower that is there on demand, the engine leaves its graphs for the steps that read an image.
    if graphs := graphs_of(flags, sees_images=start.vision is not None and not start.vision.is_on_demand):
        flags = fit_to_graphs(flags, graphs)
    return resolve_kernels(flags), graphs


def resolve_job(
    flags: Flags,
    start: Start,
    algorithm: Algorithm,
    graphs: Graphs | None,
    named: teachers.Teachers,
    entries: list[Entry],
) -> Job:
    """With the defaults that depend on the GPU's memory."""
    if not all(entry.agent.is_one_turn for entry in datasets.sampled(entries)):  # a turn's cache outlives its request
        flags = flags.with_defaults(inference_dynamic_batching_prefix_caching_eviction_policy="lru")
    loaded = {
        (each.model, each.device, each.dtype): each
        for entry in datasets.sampled(entries)
        for each in entry.agent.rubric.classifiers
        if each.servers is None
    }
    on_gpus = [each for each in loaded.values() if each.device != "cpu"]
    whole = {"classifiers": sum(_classifier_bytes(each) + _CONTEXT_BYTES for each in on_gpus)}
    sees_images = start.vision is not None and (start.vision.reaches_layers or not start.vision.is_on_demand)
    if sees_images:
        whole["vision tower"] = _tower_parameters(start.vision) * itemsize(flags)
    resident = Models(
        trains=not (flags.skip_train or flags.rl_rollout_only),
        others=tuple(_other_models(flags, start, algorithm, named)),
        whole=whole,
        on_the_host=sum(_classifier_bytes(each) for each in loaded.values() if each.device == "cpu"),
    )
    layers = choose_inference_layers(flags, resident, graphs, sees_images)
    flags, planned = fit_to_memory(flags.with_values(rl_inference_layers=layers), resident, graphs)
    flags, memory = resolve_memory(flags, graphs, planned)
    return Job(flags, resident, memory)


def planned_job(flags: Flags, start: Start, entries: list[Entry]) -> tuple[Job, Algorithm]:
    """As a run would set it up, but without its data or tokenizer. `entries` may be empty, and need not be open."""
    flags, declared = adopt_preset(count_trainers(flags))
    if not (flags.train_iters or flags.train_samples):
        flags = flags.with_values(train_iters=_ANY_LENGTH)
    if flags.lr is None and not flags.rl_rollout_only:
        flags = flags.with_values(lr=1.0)
    if declared.kind.learns_from == "demonstrations":
        flags = datasets.resolve_supervised(flags, entries)
    elif not flags.rl_replay_rollouts:
        flags = flags.with_values(generates=True)
    flags, graphs = resolve_model(flags, start)
    flags = sizes.resolve_lengths(sizes.resolve_batch_size(layout.resolve_training_layout(flags)))
    flags = models.resolve_vocabulary(flags, None)
    algorithm = build_algorithm(declared, flags, sizes.schedule_of(flags, start))
    named = teachers.name_teachers(flags, algorithm, entries)
    return resolve_job(flags, start, algorithm, graphs, named, entries), algorithm


def _other_models(flags: Flags, start: Start, algorithm: Algorithm, named: teachers.Teachers) -> Iterator[Other]:
    def architecture(name: str | None) -> dict[str, object]:
        if name is None or checkpoint_exists(name):
            return {}
        own = models.with_architecture(flags, start, _config_of(name, flags.rl_model_family))
        return {key: value for key, value in own.values.items() if value is not flags.values.get(key)}

    is_the_policy = flags.rl_lora_rank and not flags.rl_reference_model  # without its adapters
    if models.needs_reference(flags, algorithm) and not (flags.rl_reference_url or is_the_policy):
        yield Other("reference", architecture(flags.rl_reference_model), offloading_flag="rl_offload_reference")
    for name, spec in models.auxiliary_specs(flags, algorithm).items():
        has_optimizer = spec.optimisation is not None and not flags.skip_train
        yield Other(role(name), architecture(flags[f"rl_{name}"]), has_optimizer, spec.output == "scores")
    distinct = list(dict.fromkeys(teachers.local_models(named).values()))
    for number, name in enumerate(distinct, 1):
        label = f"teacher {number}" if len(distinct) > 1 else "teacher"
        yield Other(label, architecture(name), offloading_flag="rl_offload_teacher")


# A search for layouts asks for these many times.
_config_of, _classifier_bytes = functools.cache(HuggingFaceModel), functools.cache(classifier_bytes)


@functools.cache
def _tower_parameters(vision: VisionTower) -> int:
    with torch.device("meta"):
        return sum(each.numel() for each in vision.build().parameters())
