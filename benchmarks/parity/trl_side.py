"""TRL's half, in TRL's interpreter. Each case leaves norms.json in its folder, beside the data that it trained on."""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import Trainer
from trl.experimental.iw_opd import IWOPDConfig, IWOPDTrainer

from benchmarks.parity.cases import CASES, GROUP, NEW_TOKENS, PROMPTS, REWARD_WEIGHTS, TRL_COMMON, Case

FLOAT32 = {"dtype": "float32"}
_STOP, _FIRST_ORDINARY_TOKEN = 2, 4


def settings(case: Case, folder: Path, rows: int, micro_batch: int) -> dict[str, Any]:
    """A step takes `rows` sequences, in float32 on the CPU."""
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": rows // micro_batch}
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    place = {"output_dir": str(folder / "trl"), "use_cpu": True, "bf16": False, "model_init_kwargs": FLOAT32}
    return TRL_COMMON | sizes | quiet | place | case.settings


def write_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def record(folder: Path, trainer: Trainer, rollouts: list[dict[str, Any]]) -> None:
    write_lines(folder / "rollouts" / f"iter_{trainer.state.global_step + 1:07d}.jsonl", rollouts)


def made_up_rollouts(case: Case, model: torch.nn.Module, rng: random.Random) -> list[dict[str, Any]]:
    """Of uneven length. One group is constant, one response is unscored, and one reward sometimes does not apply."""

    def tokens(count: int) -> list[int]:
        return [rng.randrange(_FIRST_ORDINARY_TOKEN, model.config.vocab_size) for _ in range(count)]

    rollouts = []
    for group in range(PROMPTS):
        prompt = tokens(rng.randint(2, 9))
        for member in range(GROUP):
            is_cut_off = group == member
            response = tokens(NEW_TOKENS) if is_cut_off else [*tokens(rng.randrange(NEW_TOKENS)), _STOP]
            with torch.no_grad():
                table = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            scores = {"right": float(member <= group), "style": rng.choice([None, 0.0, 0.1, 0.3])}
            scores = {(1, 2): dict.fromkeys(scores)}.get((group, member), scores)
            scores = {"right": 1.0, "style": 0.25} if group == PROMPTS - 1 else scores
            terms = [REWARD_WEIGHTS[name] * score for name, score in scores.items() if score is not None]
            rollouts.append(
                {"group": group, "prompt_tokens": prompt, "response_tokens": response}
                | {"logprobs": [table[t, own].item() + rng.gauss(0, case.mismatch) for t, own in enumerate(response)]}
                | {"reward": sum(terms) if terms else None, "rewards": scores, "reward_weights": REWARD_WEIGHTS}
                | {"finish_reason": "length" if is_cut_off else "stop"}
            )
    return rollouts


def grpo(case: Case, folder: Path) -> Trainer:
    """TRL computes advantages, old and reference log-probs and the loss. Only the sampling is replaced."""
    rng = random.Random(0)

    def sample(prompts: list[str], trainer: Trainer) -> dict[str, Any]:
        record(folder, trainer, rollouts := made_up_rollouts(case, trainer.model, rng))
        names = {"prompt_ids": "prompt_tokens", "completion_ids": "response_tokens"}
        names |= {"logprobs": "logprobs", "scores": "rewards"}
        return {theirs: [rollout[ours] for rollout in rollouts] for theirs, ours in names.items()}

    def right(scores: list[dict[str, float | None]], **other: Any) -> list[float | None]:
        return [own["right"] for own in scores]

    def style(scores: list[dict[str, float | None]], **other: Any) -> list[float | None]:
        return [own["style"] for own in scores]

    # TRL's entropy term is a mean for each micro-batch, so that case has only one.
    own = settings(case, folder, PROMPTS * GROUP, PROMPTS * GROUP if "entropy_coef" in case.settings else GROUP)
    own |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "reward_weights": [*REWARD_WEIGHTS.values()]}
    trainer = trl.GRPOTrainer(
        str(folder.parent / "model"),
        reward_funcs=[right, style],
        args=trl.GRPOConfig(**own | {"use_vllm": False}),
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * PROMPTS}),
        rollout_func=sample,
    )
    if own.get("use_vllm"):  # TRL corrects only under this switch, and asks nothing else of vLLM beside `rollout_func`
        trainer.use_vllm, trainer._last_loaded_step = True, -1
        trainer.vllm_generation = SimpleNamespace(sync_weights=lambda: None)
    return trainer


def conversations() -> list[list[dict[str, str]]]:
    """Row n has n + 1 turns of the assistant's."""
    rng = random.Random(0)

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": "".join(rng.choices("0123456789qrstuvwxyz", k=rng.randint(2, 14)))}

    return [[message(role) for role in ("user", "assistant") * (row + 1)] for row in range(PROMPTS)]


def sft(case: Case, folder: Path) -> Trainer:
    """Each step takes all rows, so their order does not matter. Each side tokenises and masks them by itself."""
    forms = {
        "messages": lambda chat: {"messages": chat},
        "completions": lambda chat: {"prompt": chat[:-1], "completion": chat[-1:]},
        "text": lambda chat: {"prompt": chat[0]["content"], "completion": chat[1]["content"]},
    }
    write_lines(folder / "rows.jsonl", rows := list(map(forms[case.rows], conversations())))
    config = trl.SFTConfig(**settings(case, folder, PROMPTS, PROMPTS // 2))
    return trl.SFTTrainer(str(folder.parent / "model"), args=config, train_dataset=Dataset.from_list(rows))


def unscored(pairs: list[tuple[list[int], list[int]]]) -> list[dict[str, Any]]:
    return [
        {"group": group, "prompt_tokens": prompt, "response_tokens": response, "reward": None}
        for group, (prompt, response) in enumerate(pairs)
    ]


def full_distillation(case: Case, folder: Path) -> Trainer:
    """TRL's student samples for itself, and this package replays that."""

    class Recording(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> list[list[int]]:
            responses = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            record(folder, self, unscored(list(zip(prompt_ids, responses, strict=True))))
            return responses

    own = settings(case, folder, PROMPTS, PROMPTS // 2) | {"teacher_model_init_kwargs": FLOAT32}
    return Recording(
        str(folder.parent / "model"),
        str(folder.parent / "teacher"),
        trl.DistillationConfig(**own, max_completion_length=NEW_TOKENS),
        train_dataset=Dataset.from_list([{"prompt": chat[:-1]} for chat in conversations()]),
    )


def sampled_distillation(case: Case, folder: Path) -> Trainer:
    """TRL's student samples for itself, and this package replays that."""

    class Recording(IWOPDTrainer):
        def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **counts: Any) -> Any:
            rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), inputs["labels"] >= 0, strict=True)
            record(folder, self, unscored([(ids[real & ~own].tolist(), ids[own].tolist()) for ids, real, own in rows]))
            # `counts` has the dataset's labels, and prompts have none. Without it, TRL takes the sampled tokens' mean.
            return super().compute_loss(model, inputs)

    own = settings(case, folder, PROMPTS, PROMPTS) | {"teacher_model_init_kwargs": FLOAT32}
    return Recording(
        str(folder.parent / "model"),
        str(folder.parent / "teacher"),
        IWOPDConfig(**own, max_completion_length=NEW_TOKENS),
        train_dataset=Dataset.from_list([{"messages": chat[:-1]} for chat in conversations()]),
    )


TRAINERS: dict[str, Callable[[Case, Path], Trainer]] = {
    "GRPOTrainer": grpo,
    "SFTTrainer": sft,
    "DistillationTrainer": full_distillation,
    "IWOPDTrainer": sampled_distillation,
}


def main() -> None:
    root, *names = sys.argv[1:]
    for number, name in enumerate(names):
        case, folder = CASES[name], Path(root) / str(number)
        trainer = TRAINERS[case.trainer](case, folder)
        trainer.train()
        norms = [float(line["grad_norm"]) for line in trainer.state.log_history if "grad_norm" in line]
        (folder / "norms.json").write_text(json.dumps({"version": trl.__version__, "norms": norms}))


if __name__ == "__main__":
    main()
