"""Whichever saving `make bench` switches off, more work is done, and the samples and the gradient stay the same."""

import functools
from collections import Counter

import pytest
import torch

from benchmarks.speed.savings import BIN_TOKENS, SAVINGS
from megatron_rl.device.cpu.native import library
from megatron_rl.device.patching import nothing, wrap
from tests import oracle
from tests.launcher import train

FLAGS = f"""
    --grpo-prompts-per-step 6 --grpo-group-size 3 --grpo-iterations 1 --grpo-kl-beta 0 --rl-max-new-tokens 8
    --seq-length {BIN_TOKENS} --max-position-embeddings {BIN_TOKENS} --train-iters 1 --eval-iters 0 --lr 1e-3
    --save-wgrads-interval 1"""
# For each saving, the counts that must rise without it, and those that must fall to 0.
SIGNS = {
    "a group's prompt once in training": (["trained rows"], []),
    "a group's prompt once in generation": (["generator's rows"], ["shared prompts"]),
    "no pass over zero-advantage responses": (["trained rows"], []),
    "no padding": (["trained rows"], []),
    "the vocabulary only where there is a loss, in tiles": ([], ["tiled projections"]),
    "no pass for old log-probs": (["scored rows"], []),
    "no reference at β = 0": (["scored rows"], []),
    "a layer's decoding in one call, on a CPU": ([], ["layers in one call"]),
    "the CPU's own kernels and allocator": ([], ["kernel calls", "allocator settings"]),
}
NEED_THE_KERNELS = {"layers in one call", "kernel calls"}


def count_work(path, patch):
    """Notes each call of these functions in a file, and then lets `patch` replace what it will."""

    def count(target, name_of):
        def wrapper(original):
            def counting(*args, **named):
                with path.open("a") as file:
                    file.write(name_of(*args, **named))
                return original(*args, **named)

            return counting

        wrap(target, wrapper)

    def rows(embedding, input_ids, *rest, **named):
        kind = "generator's" if torch.is_inference_mode_enabled() else "trained" if embedding.training else "scored"
        return f"{kind} rows\n" * input_ids.numel()

    count("megatron.core.models.common.embeddings.language_model_embedding:LanguageModelEmbedding.forward", rows)
    for name, target in {
        "shared prompts": "generation.group_context:GroupContext._add_sibling",
        "tiled projections": "models.head:target_logprobs",
        "layers in one call": "device.cpu.dense_layer:DenseLayer._decode",
        "kernel calls": "device.cpu.native.library:_load",
        "allocator settings": "device.cpu.memory:keep_freed_memory",
    }.items():
        count(f"megatron_rl.{target}", lambda *args, name=name, **named: f"{name}\n")
    patch()


def counted(out, model, env, flags="", patch=nothing):
    notes = out.with_name("work")
    before = functools.partial(count_work, notes, patch)
    run = train(out, "--hf-model", model, "--langrl-env-config", env, FLAGS, flags, before=before)
    return run, Counter(notes.read_text().splitlines())


@pytest.fixture(scope="module")
def usual(tmp_path_factory, model, coin_env):
    run, work = counted(tmp_path_factory.mktemp("usual") / "run", model, coin_env)
    assert 0 < run.steps[0]["rl/constant_group_share"] < 1
    return run, work


@pytest.mark.parametrize("name", SAVINGS)
def test_the_gradient_is_the_same_without(out, model, coin_env, usual, name):
    (usual, usual_work), (rising, vanishing) = usual, SIGNS[name]
    if NEED_THE_KERNELS & set(vanishing) and (lack := library.lack()):
        pytest.skip(f"there are no C++ kernels to switch off: {lack}")
    run, work = counted(out, model, coin_env, *SAVINGS[name])
    assert all(work[count] > usual_work[count] for count in rising), (work, usual_work)
    assert all(usual_work[count] > work[count] == 0 for count in vanishing), (work, usual_work)
    assert [r["response_tokens"] for r in run.rollouts(1)] == [r["response_tokens"] for r in usual.rollouts(1)]
    config = oracle.load(model).config
    oracle.assert_same_tensors(*(oracle.saved_by_megatron(each, "wgrads", 1, config) for each in (run, usual)))
