"""PPO with transformers and autograd, a call and a token at a time. It shares no code with megatron_rl.

A rollout is a line of a rollout file with `calls`. A response is as in specification.py.
"""

import math
from statistics import fmean, variance

import torch

from tests import oracle, specification


def trained_tokens(rollout):
    """(call, place in its response), in the order of the calls."""
    calls = enumerate(rollout["calls"])
    return [(number, place) for number, call in calls for place, counts in enumerate(call["loss_mask"]) if counts]


def token_rewards(rollout):
    tokens, turns = trained_tokens(rollout), rollout.get("turn_rewards", [])
    rewards = [0.0] * len(tokens)
    rewards[-1] += rollout["reward"] - sum(turns)
    for turn, reward in enumerate(turns):
        if earlier := [t for t, (call, _) in enumerate(tokens) if call <= turn]:
            rewards[earlier[-1]] += reward
    return rewards


def gae(rewards, values, gamma, lam):
    values = [*values, 0.0]
    deltas = [reward + gamma * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
    return [sum((gamma * lam) ** (s - t) * deltas[s] for s in range(t, len(deltas))) for t in range(len(deltas))]


def whiten(by_response):
    everything = [value for own in by_response for value in own]
    mean, spread = fmean(everything), math.sqrt(variance(everything) + 1e-8)
    return [[(value - mean) / spread for value in own] for own in by_response]


def _of_trained_tokens(rollout, of_call):
    return torch.cat([of_call(call)[torch.tensor(call["loss_mask"]).bool()] for call in rollout["calls"]])


def logprobs(model, rollout, temperature):
    return _of_trained_tokens(rollout, lambda call: oracle.logprobs(model, call, temperature))


class Critic(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.model = oracle.load(folder).model
        self.score = torch.nn.Parameter(torch.zeros(1, self.model.config.hidden_size))

    def forward(self, rollout):
        def values(call):
            hidden = self.model(torch.tensor([call["prompt_tokens"] + call["response_tokens"]])).last_hidden_state
            return (hidden[0, len(call["prompt_tokens"]) - 1 : -1] @ self.score[0]).double()

        return _of_trained_tokens(rollout, values)


def step(model, loss, lr):
    """Adam without memory, and with ε = 5. Gives the gradients."""
    parameters = dict(model.named_parameters())
    gradients = dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter -= lr * gradients[name] / (gradients[name].abs() + 5)
    return gradients


def mini_batches(responses, parts, passes):
    count = len(responses)
    return [responses[count * part // parts : count * (part + 1) // parts] for part in range(parts)] * passes


@torch.no_grad()
def responses_of(rollouts, policy, reference, temperature, beta):
    responses = []
    for rollout in rollouts:
        old, ref = (logprobs(model, rollout, temperature).tolist() for model in (policy, reference))
        penalties = [beta * (own - other) for own, other in zip(old, ref, strict=True)]
        responses.append({"rollout": rollout, "old": old, "gen": None, "ref": ref, "penalties": penalties})
        if penalties and rollout["reward"] is not None:
            responses[-1]["rewards"] = [r - k for r, k in zip(token_rewards(rollout), penalties, strict=True)]
    return responses


def train_critic(critic, responses, batches, lr, gamma, lam, clip):
    """Leaves `values` from before the first step. Gives the metrics, and the last step's gradients."""
    for r in responses:
        with torch.no_grad():
            r["values"] = critic(r["rollout"]).tolist()
        r["targets"] = [a + v for a, v in zip(gae(r["rewards"], r["values"], gamma, lam), r["values"], strict=True)]
    losses, clipped = [], []
    for batch in batches:
        terms = []
        for r in batch:
            for value, old, target in zip(critic(r["rollout"]), r["values"], r["targets"], strict=True):
                plain, bounded = (value - target) ** 2, (value.clamp(old - clip, old + clip) - target) ** 2
                terms.append(max(plain, bounded) / 2)
                clipped.append(bool(bounded > plain))
        gradients = step(critic, sum(terms) / len(terms), lr)
        losses += [term.item() for term in terms]
    values, targets = ([value for r in responses for value in r[name]] for name in ("values", "targets"))
    errors = [target - value for target, value in zip(targets, values, strict=True)]
    metrics = {"loss": fmean(losses), "clipped_share": fmean(clipped), "value_mean": fmean(values)}
    return metrics | {"explained_variance": 1 - variance(errors) / variance(targets)}, gradients


def policy_loss(policy, batch, temperature, nll_weight=0.0, **options):
    for r in batch:
        r["now"] = logprobs(policy, r["rollout"], temperature)
    right = [-own for r in batch if (r["rollout"]["reward"] or 0) > 0 for own in r["now"]]
    return specification.clipped_loss(batch, **options) + nll_weight * sum(right) / max(len(right), 1)
