"""Every loss and advantage, read from its definition a token at a time. It shares no code with megatron_rl.

A response is a dict. `now`, `old`, `ref`, `gen`, `entropy` and `adv` hold one number for each of its loss tokens.
"""

import math

import torch


def sg(value):
    return float(value.detach()) if torch.is_tensor(value) else value


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def softplus(value):
    return torch.log(1 + torch.exp(value))


def advantages(rewards, estimator="grpo", divisor_less=0, eps=1e-4):
    valid = [reward for reward in rewards if reward is not None]
    result = []
    for reward in rewards:
        if reward is None or len(set(valid)) < 2:
            result.append(0.0)
            continue
        size, mean = len(valid), sum(valid) / len(valid)
        deviation = math.sqrt(sum((other - mean) ** 2 for other in valid) / (size - divisor_less))
        by_name = {"grpo": (reward - mean) / (deviation + eps), "dr-grpo": reward - mean}
        by_name["maxrl"] = (reward - mean) / mean if mean else 0
        result.append(by_name.get(estimator, reward - (sum(valid) - reward) / (size - 1)))
    return result


def advantages_per_reward(scores, weights, **baseline):
    """`scores` has a list for each reward, with a number or None for each response of one group."""
    each = [advantages(own, **baseline) for own in scores]
    return [sum(weight * own[i] for weight, own in zip(weights, each, strict=True)) for i in range(len(scores[0]))]


def batch_std(values, divisor_less=0):
    mean = sum(values) / len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - divisor_less))


def correction(rule, weights, t):
    """The factor of token t, from its response's w. A w that is unknown is None."""
    level, action, low, high = rule.split(":")
    low, high, weights = float(low), float(high), [1 if w is None else w for w in weights]
    product = math.prod(weights)
    values = {"token": weights, "sequence": [product] * len(weights)}.get(level)
    values = values or [product ** (1 / len(weights))] * len(weights)
    inside = [low <= value <= high for value in values]
    by_action = {"truncate": min(max(values[t], low), high), "mask": values[t] if inside[t] else 0}
    return (by_action | {"reject": int(inside[t]), "veto": int(all(inside))})[action]


def dppo_keeps(p, mu, advantage, divergence, delta):
    distance = abs(p - mu) if divergence == "tv" else mu * math.log(mu / p) + (1 - mu) * math.log((1 - mu) / (1 - p))
    return not (distance > delta and (p - mu) * advantage > 0)


def kl(estimator, now, ref):
    gap = now - ref
    return {"k1": gap, "k2": gap * gap / 2, "k3": torch.exp(-gap) + gap - 1}[estimator]


def clipped_loss(
    responses,
    clip_low=0.2,
    clip_high=0.2,
    policy_loss="clip",
    dual_clip=0,
    aggregation="token",
    kl_beta=0,
    kl_estimator="k3",
    entropy_weight=0,
    entropy="sampled",
    ratio_against="old",
    ratio_clamp=10,
    importance_sampling=False,
    importance_cap=None,
    importance_mask=False,
    max_new_tokens=1,
    corrections=None,
    off_policy_threshold=None,
    dppo=("tv", 0.2),
    sapo=(1, 1.05),
):
    """Notes in each response's `dropped` how many of its tokens a correction dropped."""
    total, tokens = torch.zeros((), dtype=torch.float64), sum(len(response["now"]) for response in responses)
    for r in responses:
        length = len(r["now"])
        if ratio_against == "old":
            log_ratios = [r["now"][t] - r["old"][t] for t in range(length)]
        else:
            log_ratios = [torch.clamp(r["now"][t] - r["gen"][t], -ratio_clamp, ratio_clamp) for t in range(length)]
        trainer = r["old"] if ratio_against == "old" else [sg(now) for now in r["now"]]
        weights = [None if r["gen"] is None else math.exp(trainer[t] - r["gen"][t]) for t in range(length)]
        drift = sum((r["gen"] or r["old"])[t] - sg(r["now"][t]) for t in range(length)) / max(length, 1)
        group_tokens = sum(len(other["now"]) for other in responses if other.get("group") == r.get("group"))
        r["dropped"] = 0
        for t in range(length):
            now, advantage, ratio = r["now"][t], r["adv"][t], torch.exp(log_ratios[t])
            if policy_loss == "gspo":  # in its sequence form, which needs one advantage for the response
                ratio = torch.exp(torch.clamp(sum(log_ratios) / length, max=10))
            clipped = torch.clamp(ratio, 1 - clip_low, 1 + clip_high)
            term = (
                -sg(clipped) * advantage * now
                if policy_loss == "cispo"
                else -min(ratio * advantage, clipped * advantage)
            )
            if policy_loss == "dppo":
                mu = math.exp(r["old" if ratio_against == "old" else "gen"][t])
                term = -dppo_keeps(math.exp(sg(now)), mu, advantage, *dppo) * ratio * advantage
            if policy_loss == "sapo":
                tau = sapo[0] if advantage > 0 else sapo[1]
                term = -4 / tau / (1 + torch.exp(-tau * (ratio - 1))) * advantage
            if dual_clip and advantage < 0 and policy_loss not in ("cispo", "sapo"):
                term = min(term, -dual_clip * advantage)
            factor = math.prod(correction(rule, weights, t) for rule in corrections or ())
            if off_policy_threshold is not None and advantage < 0 and drift > off_policy_threshold:
                factor = 0
            term, r["dropped"] = term * factor, r["dropped"] + (factor == 0)
            if importance_sampling and r["gen"] is not None:
                weight = math.exp(r["old"][t] - r["gen"][t])
                if importance_cap is not None and weight > importance_cap:
                    weight = 0 if importance_mask else importance_cap
                term = term * weight
            if kl_beta:
                term = term + kl_beta * kl(kl_estimator, now, r["ref"][t])
            term = term - entropy_weight * (r["entropy"][t] if entropy == "true" else -torch.exp(now) * now)
            denominator = {"token": tokens, "sequence": len(responses) * length}
            denominator["prompt"] = len({other.get("group") for other in responses}) * group_tokens
            total = total + term / denominator.get(aggregation, len(responses) * max_new_tokens)
    return total


def oreal_reward_loss(responses):
    """`scores` holds u."""
    total = 0
    for r in responses:
        chance = torch.sigmoid(sum(r["scores"]) / len(r["scores"]))
        total = total - torch.log(chance if r["correct"] else 1 - chance)
    return total / len(responses)


def oreal_weights(scores, correct, mode, level):
    scores = [sg(score) for score in scores]
    sure = [sigmoid(sum(scores[: t + 1]) / (t + 1)) for t in range(len(scores))]
    sure = sure if correct else [1 - value for value in sure]
    if mode == "threshold":
        return [min(max((value - level) / (1 - level), 0), 1) for value in sure]
    top = sorted(range(len(sure)), key=lambda t: -sure[t])[: max(1, math.floor(level * len(sure)))]
    low, high = min(sure[t] for t in top), max(sure[t] for t in top)
    return [0 if t not in top else 1 if low == high else (sure[t] - low) / (high - low) for t in range(len(sure))]


def oreal_loss(responses, positive_weight=1, negative_weight=0.5, scales_positives=True, kl_beta=0, kl_estimator="k3"):
    """`weight` holds ω. Gives the positive, negative and KL parts."""
    right = sum(len(r["now"]) for r in responses if r["correct"])
    wrong = sum(len(r["now"]) for r in responses if not r["correct"])
    positive = negative = divergence = torch.zeros((), dtype=torch.float64)
    for r in responses:
        for t, now in enumerate(r["now"]):
            if r["correct"]:
                scale = r["adv"][t] if scales_positives else 1
                positive = positive + positive_weight / right * scale * r["weight"][t] * -now
            else:
                negative = negative - negative_weight / wrong * r["adv"][t] * r["weight"][t] * torch.exp(now - sg(now))
            if kl_beta:
                divergence = divergence + kl_beta / (right + wrong) * kl(kl_estimator, now, r["ref"][t])
    return positive, negative, divergence


def prime_reward_loss(response, group, kind, beta):
    """`q` holds the log-ratios; `q_before` their sum in the pass before the update."""
    total, acc, size = sum(response["q"]), float(response["correct"]), len(group)
    if kind == "ce":
        chance = torch.sigmoid(beta * total)
        return -acc * torch.log(chance) - (1 - acc) * torch.log(1 - chance)
    sign = 1 if acc > 0 else -1
    opponents = [other["q_before"] for other in group if sign * (acc - other["correct"]) > 0]
    loss = softplus(-sign * beta * (total - (sum(opponents) / len(opponents) if opponents else 0)))
    if kind == "dpo":
        return loss
    if kind == "bon_acc":
        share = sum(other["correct"] <= acc for other in group) / size
    else:
        share = sum(other is response or other["q_before"] <= sg(total) for other in group) / size
    return loss * size * share ** (size - 1)


def prime_advantages(
    groups,
    beta=0.05,
    discount=0,
    uses_ground_truth=False,
    granularity="token",
    norm="batch_norm",
    outcome_weight=5,
    process_weight=5,
):
    """Sets each response's `p` and `adv` from its `q`."""
    everyone = [r for group in groups for r in group]
    for r in everyone:
        delta = [beta * sg(q) for q in r["q"]]
        length, rewards = len(delta), list(delta)
        if discount > 0:
            if uses_ground_truth:
                rewards[-1] = r["correct"] - sum(delta[:-1])
            for t in reversed(range(length - 1)):
                rewards[t] += discount * rewards[t + 1]
        r["p"] = [*rewards[:-1], 0] if granularity == "token" else [0] * (length - 1) + [sum(delta)]
    if norm == "batch_norm":
        largest = max(abs(sum(r["p"][t:])) for r in everyone for t in range(len(r["p"])))
        for r in everyone:
            r["p"] = [p / (largest + 1e-6) for p in r["p"]]
    for group in groups:
        size, means = len(group), sum(sum(r["p"]) / len(r["p"]) for r in group)
        for r in group:
            process = [(size * p - means) / (size - 1) for p in r["p"]]
            outcome = (size * r["correct"] - sum(other["correct"] for other in group)) / (size - 1)
            r["adv"] = [outcome_weight * outcome + process_weight * sum(process[t:]) for t in range(len(process))]
    returns = [value for r in everyone for value in r["adv"]]
    mean = sum(returns) / len(returns)
    variance = sum((value - mean) ** 2 for value in returns) / (len(returns) - 1)
    for r in everyone:
        r["adv"] = [(value - mean) / math.sqrt(variance + 1e-8) for value in r["adv"]]
