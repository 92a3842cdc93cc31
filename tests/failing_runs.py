"""Real tiny runs that are healthy, or are made to fail from a known step by a flag, a reward or a tool."""

import json
from dataclasses import dataclass
from pathlib import Path

import transformers

from tests import scripted, tiny
from tests.launcher import train, write_lines

FAULTS = Path(__file__).with_name("faults.py")
COMMON = (
    "--grpo-prompts-per-step 8 --grpo-group-size 8 --grpo-iterations 1 --rl-max-new-tokens 32 --lr 0.002 "
    "--lr-decay-style constant "
    "--grpo-kl-beta 0 --rl-reward-workers 1 --rl-prompts-per-eval 64 --eval-interval 4 --save-interval 8 "
    "--rl-export-hf-interval 0 --rl-eval-temperature 1"
)
_LAYERS = {"num_hidden_layers": 2}


@dataclass(frozen=True)
class Case:
    flags: str = ""
    reward: str = "digits"
    fault: str = ""
    """As tests/faults.py names it."""
    then: str = ""
    """The run is stopped before the failure's start, and continued with these flags."""
    has_second_environment: bool = False


FAILING = {
    "reward_collapse": Case("--lr 0.005", then="--lr 0.5 --override-opt-param-scheduler"),
    "entropy_collapse": Case(
        reward="coin", then="--grpo-entropy-term-weight -1 --rl-entropy true --lr 0.02 --override-opt-param-scheduler"
    ),
    "entropy_blow_up": Case("--lr 0.005", then="--grpo-entropy-term-weight 2 --rl-entropy true"),
    "gradient_spike": Case("--rl-algorithm dr-grpo", fault="outlier"),
    "growing_mismatch": Case(then="--rl-partial-rollouts --rl-generation-lag 3"),
    "runaway_length": Case("--lr 0.008", fault="pays for length"),
    "reward_hacking": Case(
        "--lr 0.005 --rl-eval-samples 2 --grpo-entropy-term-weight 0.2 --rl-entropy true", fault="loophole"
    ),
    "dead_groups": Case("--lr 0.005", fault="always zero", has_second_environment=True),
    "failing_tools": Case("--grpo-prompts-per-step 4", "used_a_tool", fault="tool is down"),
    "growing_memory": Case("--grpo-prompts-per-step 4", "used_a_tool", fault="leak"),
}
HEALTHY = {
    "grpo, two passes": Case("--grpo-iterations 2 --grpo-kl-beta 0.01"),
    "grpo, until solved": Case("--lr 0.008", "first_is_a_digit"),
    "rloo, 2 prompts × 4": Case("--rl-algorithm rloo --grpo-prompts-per-step 2 --grpo-group-size 4"),
    "dapo, two environments": Case("--rl-algorithm dapo", has_second_environment=True),
    "gspo, lag 2": Case("--rl-algorithm gspo --rl-partial-rollouts --rl-generation-lag 2 --lr-warmup-iters 8"),
    "cispo, tools": Case("--rl-algorithm cispo --grpo-prompts-per-step 4", "used_a_tool"),
    "ppo": Case("--rl-algorithm ppo --rl-value-model-lr 0.002 --ppo-freeze-steps 4"),
    "oreal": Case("--rl-algorithm oreal --oreal-freeze-steps 4 --rl-reward-model-lr 0.002", "first_is_a_digit"),
    "distill": Case("--rl-algorithm distill --rl-teacher-model TEACHER"),
    "sft": Case("--rl-algorithm sft", reward=""),
}


def _make_model(folder, seed):
    """An eighth of its tokens end a response, so that lengths can both grow and shrink."""
    tiny.make_model(folder, seed=seed, **_LAYERS)
    transformers.GenerationConfig(eos_token_id=[tiny.STOP, *range(88, 100)]).save_pretrained(folder)
    return folder


def _make_tool_user(folder, seed):
    """A whole call is one token, so that random weights call the tool."""
    tokenizer = scripted.make_tokenizer()._tokenizer
    tokenizer.add_tokens([scripted.call_of("look", page=page) for page in range(60)])
    stops = range(len(tokenizer), len(tokenizer) + 120)
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<end{stop}>" for stop in stops]})
    tiny.make_model(folder, seed=seed, vocab_size=len(tokenizer), max_position_embeddings=1024, **_LAYERS)
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=[1, *stops]).save_pretrained(folder)
    return folder


def _make_environment(folder, case, start):
    def entry(name, fault):
        for split, numbers in (("train", range(200)), ("eval", range(200, 264))):
            columns = {"fault": fault, "start": start, "held_out": split == "eval", "flag": str(folder / "flag")}
            columns = columns if case.reward else {"completion": "123"}
            write_lines(folder / f"{name}_{split}.jsonl", [{"prompt": f"{n} + {n % 7}?", **columns} for n in numbers])
        keys = {"env_id": name, "dataset": f"{name}_train.jsonl", "eval_dataset": f"{name}_eval.jsonl"}
        if case.reward == "used_a_tool":
            keys |= {"environment_factory": f"{FAULTS}:Directory", "max_tool_calling_iterations": 1}
            del keys["eval_dataset"]
        keys |= {"rewards": [f"{FAULTS}:{case.reward}"]} if case.reward else {}
        return {"agent_type": "DatasetAgent" if case.reward else "SFTAgent", "agent_args": keys}

    entries = [entry("first", case.fault), *([entry("second", "")] if case.has_second_environment else [])]
    (folder / "env.yaml").write_text(json.dumps(entries))
    return folder / "env.yaml"


def play(folder, case, seed, start, steps):
    """The run is `folder / "run"`. `start` is the first step with the fault. Returns it, with all its stderr."""
    model = (_make_tool_user if case.reward == "used_a_tool" else _make_model)(folder / "model", seed)
    flags = f"{COMMON} {case.flags} --seed {seed + 1} --train-iters {steps}"
    if "TEACHER" in flags:
        flags = flags.replace("TEACHER", str(_make_model(folder / "teacher", seed + 1)))
    if not case.reward:
        flags = (
            "--rl-algorithm sft --grpo-prompts-per-step 8 --lr 0.002 --eval-interval 4 "
            + flags[flags.index("--seed") :]
        )
    given = "--hf-model", model, "--langrl-env-config", _make_environment(folder, case, start), flags
    before = train(folder / "run", *given, "--exit-interval", start - 1).err if case.then else ""
    run = train(folder / "run", *given, case.then)
    run.errs.insert(0, before)
    return run
