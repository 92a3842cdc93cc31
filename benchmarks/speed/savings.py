"""Each saving, and how to switch it off: by a flag where users have one, and otherwise by a patch."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_rl.device.patching import nothing, replace, wrap

BIN_TOKENS = 1024


class Saving(NamedTuple):
    flags: str = ""
    patch: Callable[[], None] = nothing


def _pad_bins() -> None:
    def padded(build: Callable[..., Any]) -> Callable[..., Any]:
        return lambda trees, sharding, *rest: build(trees, dataclasses.replace(sharding, multiple=BIN_TOKENS), *rest)

    wrap("megatron_rl.training.batches:build_bin", padded)


def _project_every_row() -> None:
    def project(head: Any, hidden_states: Any, output_layer: Any, output_weight: Any, **given: Any) -> Any:
        bin, weight = given["bin"], output_layer.weight if output_weight is None else output_weight
        return (hidden_states.squeeze(1) @ weight[: head.vocab_size].T).log_softmax(dim=1)[bin.target_rows, bin.targets]

    replace("megatron_rl.models.head:LogProbHead.project", project)


def _take_old_logprobs() -> None:
    from megatron_rl.runtime.passes import compute_outputs

    def take(packed: Any, iteration: int, policy: list[Any], head: Any, reference: None) -> None:
        bins = packed.mini_batch(iteration).bins
        for bin, logprobs in zip(bins, compute_outputs(policy, bins, head), strict=True):
            bin.old_logprobs = logprobs

    replace("megatron_rl.training.batches:PackedBatch.compute_logprobs", take)


def _leave_the_cpu_untuned() -> None:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "0"
    os.environ["MEGATRON_RL_CPU_KERNELS"] = "0"
    replace("megatron_rl.device.cpu.memory:keep_freed_memory", nothing)


def _decode_through_megatron() -> None:
    replace("megatron_rl.device.cpu.dense_layer:suits", lambda config: False)


def _compute_every_response() -> None:
    replace("megatron_rl.algorithms.clipped:Clipped.has_gradient", lambda *args: True)


def _ask_for_the_reference() -> None:
    replace("megatron_rl.algorithms.clipped:Clipped.needs_reference", True)


SAVINGS = {
    "a group's prompt once in training": Saving("--no-rl-prefix-sharing"),
    "a group's prompt once in generation": Saving("--no-inference-dynamic-batching-prefix-caching"),
    "no pass over zero-advantage responses": Saving(patch=_compute_every_response),
    "no padding": Saving(patch=_pad_bins),
    "the vocabulary only where there is a loss, in tiles": Saving(patch=_project_every_row),
    "no pass for old log-probs": Saving(patch=_take_old_logprobs),
    "no reference at β = 0": Saving(patch=_ask_for_the_reference),
    "a layer's decoding in one call, on a CPU": Saving(patch=_decode_through_megatron),
    "the CPU's own kernels and allocator": Saving(patch=_leave_the_cpu_untuned),
}
