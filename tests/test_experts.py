"""Mixture-of-experts gradients and router replay, against transformers and autograd."""

import pytest

from tests import oracle
from tests.launcher import train
from tests.test_layouts import EP2, INVERTIBLE_ADAM, PP2, RECOMPUTE, REPLAY, TP2, gradients

TWO_PASSES = (
    "--grpo-prompts-per-step 2 --grpo-group-size 4 --grpo-iterations 2 --train-iters 2 --rl-max-new-tokens 10 "
    f"--grpo-kl-beta 0 --grpo-clamp-eps-lower 1 --grpo-clamp-eps-upper 99 {INVERTIBLE_ADAM}"
)


def by_expert(model):
    """transformers keeps a layer's experts in two stacked tensors; its files have one for each projection."""
    result = {}
    for name, parameter in model.named_parameters():
        layer, stacked, kind = name.rpartition(".experts.")
        if not stacked:
            result[name] = parameter.grad
            continue
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for expert, gradient in enumerate(parameter.grad):
            for part, piece in zip(parts, gradient.chunk(len(parts)), strict=True):
                result[f"{layer}.experts.{expert}.{part}.weight"] = piece
    return result


def second_step_gradients(start, moved, rollouts, replay):
    """With `replay`, each router of the moved model is made to take the starting model's choice."""
    old, model, chosen, changed = oracle.load(start), oracle.load(moved), {}, []

    def record(layer, output):
        chosen[layer] = output[2]

    def force(layer, output):
        logits, _, own = output
        changed.append((own.sort().values != chosen[layer].sort().values).any())
        weights = logits.gather(1, chosen[layer]).softmax(-1)
        return (logits, weights, chosen[layer]) if replay else None

    for layer in range(1, 4):
        gate = model.model.layers[layer].mlp.gate
        old.model.layers[layer].mlp.gate.register_forward_hook(lambda _, __, out, layer=layer: record(layer, out))
        gate.register_forward_hook(lambda _, __, out, layer=layer: force(layer, out))

    total = sum(len(rollout["response_tokens"]) for rollout in rollouts)
    for rollout, advantage in zip(rollouts, oracle.advantages(rollouts), strict=True):
        before = oracle.logprobs(old, rollout).detach()
        (-advantage * (oracle.logprobs(model, rollout) - before).exp().sum() / total).backward()
    assert any(changed), "the first update must change some route, or replay would show nothing"
    return by_expert(model)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ""),
        (1, REPLAY),
        (1, f"{REPLAY} --recompute-granularity selective --recompute-modules moe --no-rl-prefix-sharing"),
        (4, f"{REPLAY} {TP2} {PP2} {EP2} --expert-tensor-parallel-size 1 {RECOMPUTE} --seq-length 48"),
    ],
)
def test_the_second_pass_uses_generations_experts_only_with_replay(out, moe_model, env, ranks, flags):
    run = train(out, "--hf-model", moe_model, "--langrl-env-config", env, TWO_PASSES, flags, ranks=ranks)
    expected = second_step_gradients(moe_model, out / "hf" / "iter_0000001", run.rollouts(1), REPLAY in flags)
    oracle.assert_same_tensors(gradients(run, moe_model, 2), expected)
