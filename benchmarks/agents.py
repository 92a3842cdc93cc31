"""What trees save in training an agent, and what the endpoint costs in sampling one.

python -m benchmarks.agents [trees] [endpoint]
"""

import argparse
import functools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from megatron_rl.envs import Agent, Episode
from megatron_rl.rollout import Messages, Prompt

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TURNS, REASONING, ANSWER, TOOL_OUTPUT = 2000, 10, 400, 100, 200
EPISODES, CALLS, NEW_TOKENS = 256, 3, 16
_COMMON = "--grpo-iterations 1 --grpo-kl-beta 0"


def train(folder: Path, flags: str) -> list[dict[str, float]]:
    command = [sys.executable, "-m", "megatron_rl", "train", *f"{_COMMON} {flags}".split(), "--rl-output-dir", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def write_slice(folder: Path, layers: int) -> int:
    """SmolLM2 with random weights, and the same share of its vocabulary as of its layers, so that attention, the other
    layers and the head keep their shares of the work. Returns the size of the vocabulary."""
    import transformers
    from tokenizers import Tokenizer, models

    config = transformers.AutoConfig.from_pretrained(SMOLLM)
    config.vocab_size = config.vocab_size * layers // config.num_hidden_layers
    config.num_hidden_layers = layers
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{token}": token for token in range(config.vocab_size)}, "t0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t2").save_pretrained(folder)
    return config.vocab_size


def ten_turns(rng: random.Random, history: list[int], vocabulary: int) -> list[dict[str, list[int]]]:
    """Each turn's reasoning is dropped from the history that the next one reads."""
    calls = []
    for _ in range(TURNS):
        reasoning, answer, output = (rng.choices(range(vocabulary), k=k) for k in (REASONING, ANSWER, TOOL_OUTPUT))
        calls.append({"prompt_tokens": history, "response_tokens": reasoning + answer})
        history = history + answer + output
    return calls


def trees(folder: Path, args: argparse.Namespace) -> None:
    vocabulary, rng = write_slice(folder / "model", args.layers), random.Random(0)
    prompt = rng.choices(range(vocabulary), k=PROMPT)
    group = [{"group": 0, "calls": ten_turns(rng, prompt, vocabulary), "reward": n} for n in range(args.group_size)]
    for step in range(1, args.steps + 1):
        (folder / f"iter_{step:07d}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in group))
    flags = f"--hf-model {folder / 'model'} --rl-replay-rollouts {folder} --train-iters {args.steps} --lr 1e-6"
    flags += f" --inference-max-seq-length 8192 --seq-length {args.bin_tokens} --rl-export-hf-interval 0"
    seconds = []
    for name, own in (("each call alone", "--no-rl-prefix-sharing"), ("as a tree", "")):
        steps = train(folder / f"run-{len(seconds)}", f"{flags} {own}")
        seconds.append(statistics.median(line["time/step"] for line in steps[1:] or steps))
        tokens, bins, norm = (steps[0][key] for key in ("rl/computed_tokens", "rl/bins", "grad_norm"))
        print(f"{name:16}{tokens:7,} tokens in {bins} bins  {seconds[-1]:6.1f} s a step  gradient norm {norm:.6f}")
    print(f"the tree is {seconds[0] / seconds[1]:.2f} times as fast", flush=True)


class InProcess(Agent):
    def train_prompt(self, position: int, seed: int) -> Prompt:
        return self.prompt(f"Tell a long story about {position} goats.", row=position)

    async def episode(self, episode: Episode) -> float:
        messages = episode.messages
        for _ in range(CALLS):
            said = await self.ask(episode, messages)
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on."}]
        return 0.0

    async def ask(self, episode: Episode, messages: Messages) -> str:
        return (await episode.chat(messages, max_new_tokens=NEW_TOKENS))["content"]


class OverHttp(InProcess):
    @functools.cached_property
    def client(self):
        import openai

        return openai.AsyncOpenAI(base_url="http://127.0.0.1", api_key="unused")

    async def ask(self, episode: Episode, messages: Messages) -> str:
        client = self.client.with_options(base_url=episode.base_url, api_key=episode.api_key)
        completion = await client.chat.completions.create(model="policy", messages=messages, max_tokens=NEW_TOKENS)
        return completion.choices[0].message.content


def endpoint(folder: Path, args: argparse.Namespace) -> None:
    flags = f"--hf-model {args.model} --grpo-prompts-per-step {EPISODES // 8} --grpo-group-size 8 --seq-length 192"
    flags += f" --train-iters {args.steps} --rl-rollout-only"
    rates, samples = [], []
    for agent in (InProcess.__name__, OverHttp.__name__):
        (env := folder / f"{agent}.yaml").write_text(f"- agent_type: {Path(__file__).resolve()}:{agent}")
        steps = train(folder / agent, f"{flags} --langrl-env-config {env}")
        rates.append(statistics.median(line["throughput/generated_tokens_per_s"] for line in steps[1:] or steps))
        files = sorted((folder / agent / "rollouts").glob("*.jsonl"))
        rollouts = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        samples.append([rollout["response_tokens"] for rollout in rollouts])
        whole = sum(len(rollout.get("call_spans", ())) == CALLS and not rollout["failure"] for rollout in rollouts)
        print(
            f"{agent:12}{rates[-1]:8.1f} tokens/s  {steps[-1]['time/generate']:.1f} s  {whole} of {len(rollouts)} whole"
        )
    equal = sum(first == second for first, second in zip(*samples, strict=True))
    print(
        f"the endpoint keeps {rates[1] / rates[0]:.0%} of the rate; {equal} episodes have the same tokens", flush=True
    )


PARTS = {"trees": trees, "endpoint": endpoint}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: both")
    parser.add_argument("--steps", type=int, default=3, help="of which the first warms up")
    parser.add_argument("--layers", type=int, default=1, help="for trees; SmolLM2 has 30")
    parser.add_argument("--group-size", type=int, default=4, help="for trees")
    parser.add_argument("--bin-tokens", type=int, default=32768, help="for trees")
    parser.add_argument("--model", default=SMOLLM, help="for the endpoint")
    args = parser.parse_args()
    for name in args.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder), args)


if __name__ == "__main__":
    main()
