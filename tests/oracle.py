"""GRPO with transformers and autograd, one token at a time. It shares no code with megatron_rl."""

import math
import re
from collections import defaultdict

import torch
import transformers


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    model.get_input_embeddings().padding_idx = None  # or torch would drop the pad token's share of the gradient
    return model


def logits(model, rollout):
    tokens = torch.tensor([rollout["prompt_tokens"] + rollout["response_tokens"]])
    return model(tokens).logits[0, len(rollout["prompt_tokens"]) - 1 : -1]


def logprobs(model, rollout, temperature=1.0):
    table = (logits(model, rollout).double() / temperature).log_softmax(-1)
    return table[range(len(table)), rollout["response_tokens"]]


def advantages(rollouts):
    result = []
    for rollout in rollouts:
        rewards = [r["reward"] for r in rollouts if r["group"] == rollout["group"] and r["reward"] is not None]
        if rollout["reward"] is None or len(set(rewards)) < 2:
            result.append(0.0)
            continue
        mean = sum(rewards) / len(rewards)
        deviation = math.sqrt(sum((reward - mean) ** 2 for reward in rewards) / len(rewards))
        result.append((rollout["reward"] - mean) / (deviation + 1e-4))
    return result


def grpo(model, old, reference, batch, low=0.01, high=0.01, beta=0.0, eta=0.0, cap=None, temperature=1.0):
    """The token means of the loss and of Megatron's metrics. `batch` holds (rollout, advantage) pairs."""
    terms = defaultdict(list)
    for rollout, advantage in batch:
        now = logprobs(model, rollout, temperature)
        with torch.no_grad():
            before, frozen = logprobs(old, rollout, temperature), logprobs(reference, rollout, temperature)
        for t, counts in enumerate(rollout.get("loss_mask") or [1] * len(now)):
            if not counts:
                continue
            ratio = torch.exp(now[t] - before[t])
            weight = 1.0
            if cap is not None and "logprobs" in rollout:
                weight = min(math.exp(before[t] - rollout["logprobs"][t]), cap)
            clipped = torch.clamp(ratio, 1 - low, 1 + high)
            gap = now[t] - frozen[t]
            kl = torch.exp(-gap) + gap - 1
            entropy = -torch.exp(now[t]) * now[t]
            terms["lm loss"].append(-weight * min(ratio * advantage, clipped * advantage) + beta * kl - eta * entropy)
            terms["rl/kl_term"].append(kl)
            terms["rl/pi_over_pi_old"].append(ratio)
            terms["rl/entropy_term"].append(entropy)
            terms["rl/truncated_from_above"].append((ratio > 1 + high).double())
            terms["rl/truncated_from_below"].append((ratio < 1 - low).double())
    return {name: torch.stack(values).mean() for name, values in terms.items()}


def descend(folder, reference, batches, lr, **options):
    """Plain gradient descent over one rollout batch's mini-batches: each step's (metrics, gradients, new weights)."""
    model, old, frozen = load(folder), load(folder), load(reference)
    history = []
    for batch in batches:
        model.zero_grad()
        metrics = grpo(model, old, frozen, batch, **options)
        metrics["lm loss"].backward()
        gradients = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= lr * parameter.grad
        weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        history.append(({name: value.item() for name, value in metrics.items()}, gradients, weights))
    return history


def saved_by_megatron(run, kind, iteration, config):
    """What --save-wgrads-interval or --save-params-interval wrote on one rank, by transformers' names."""
    (path,) = (run.folder / "checkpoints" / kind / f"iter_{iteration:07d}").iterdir()
    renamed = {
        "embedding.word_embeddings": "model.embed_tokens",
        "output_layer": "lm_head",
        "decoder.final_layernorm": "model.norm",
        "decoder.layers": "model.layers",
        "self_attention.linear_proj": "self_attn.o_proj",
        "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
        "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "linear_fc2": "down_proj",
    }
    tensors = {}
    for name, tensor in torch.load(path, weights_only=False)["model_chunk0"].items():
        name = re.sub("|".join(renamed), lambda found: renamed[found[0]], name)
        if "linear_qkv" in name:
            heads = config.num_attention_heads // config.num_key_value_heads
            by_head = tensor.unflatten(0, (config.num_key_value_heads, heads + 2, -1))
            for letter, part in zip("qkv", by_head.split([heads, 1, 1], dim=1), strict=True):
                tensors[name.replace("self_attention.linear_qkv", f"self_attn.{letter}_proj")] = part.flatten(0, 2)
        elif "linear_fc1" in name:
            tensors[name.replace("linear_fc1", "gate_proj")], tensors[name.replace("linear_fc1", "up_proj")] = (
                tensor.chunk(2)
            )
        elif "embed_tokens" in name or "lm_head" in name:
            assert not tensor[config.vocab_size :].any(), "padded vocabulary rows must stay zero"
            tensors[name] = tensor[: config.vocab_size]
        else:
            tensors[name] = tensor
    return tensors


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Each tensor's error, relative to that tensor's own norm. Returns the worst."""
    assert actual.keys() == expected.keys()
    # An expert that no token chose has a gradient of exactly 0, which must then be matched exactly.
    errors = {n: float((actual[n] - expected[n]).norm() / expected[n].norm().clamp(min=1e-30)) for n in expected}
    assert all(error < tolerance for error in errors.values()), {n: e for n, e in errors.items() if not e < tolerance}
    return max(errors.values())
