"""Generation's host time, which limits a GPU's throughput: a model so small that little else is left to measure.

python -m benchmarks.host_time [--against COMMIT]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.speed.contest import ROOT, Entry, Result, contest
from benchmarks.speed.job import Job

GROUP, PROMPT_BYTES, STOP_WORD = 8, 64, "</answer>"
ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
ONE_LAYER |= {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64}
ASYNC = "--inference-dynamic-batching-async-sched-mode async"


def make_model(folder: Path, dtype: torch.dtype = torch.float32, **config: object) -> str:
    """It has a token for each byte and no stop token, so every response has the same length."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    config |= {"vocab_size": len(alphabet), "bos_token_id": None, "eos_token_id": None}
    settings = transformers.AutoConfig.for_model(**config)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(settings).to(dtype).save_pretrained(folder)
    return str(folder)


def unpack(commit: str, folder: Path) -> Path:
    """With its own benchmarks, whose hooks name the modules as they were then."""
    command = ["git", "archive", commit, "megatron_rl", "train_rl.py", "benchmarks"]
    archive = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE)
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def make_job(model: str, requests: int, new_tokens: int, flags: str = "", **options: object) -> Job:
    prompts = [f"{number} ".ljust(PROMPT_BYTES + number % 16, "x") for number in range(requests // GROUP)]
    flags = f"--rl-rollout-only --rl-reward-workers 1 --inference-max-requests {requests} {flags}"
    return Job(model, prompts, new_tokens, GROUP, beta=0, options={"flags": flags, **options})


def microseconds(result: Result, requests: int) -> float:
    return 1e6 * result.fact("time/generate") / (requests * result.fact("rl/length_mean"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time that commit of this repository")
    parser.add_argument("--requests", type=int, nargs="+", default=[64, 512, 2048])
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3, help="timed turns, after one to warm up")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder, "model"), **ONE_LAYER)
        older = unpack(args.against, Path(folder, "older")) if args.against else None
        print(f"\n## Microseconds a sampled token, with responses of {args.new_tokens}\n")
        for number, requests in enumerate(args.requests):
            sizes = model, requests, args.new_tokens
            entries = {
                "A CPU's scheduling": Entry("ours", make_job(*sizes)),
                "With a stop word": Entry("ours", make_job(*sizes, stop=[STOP_WORD])),
                "A GPU's scheduling": Entry("ours", make_job(*sizes, ASYNC)),
            }
            if older is not None:
                entries[args.against] = Entry("ours", make_job(*sizes), package=older)
            times = [f"{microseconds(result, requests):.1f}" for result in contest(entries, args.runs).values()]
            if not number:
                print(f"| Requests | {' | '.join(entries)} |\n{'|---' * (len(entries) + 1)}|")
            print(f"| {requests:,} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
