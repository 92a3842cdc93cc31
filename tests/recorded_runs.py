"""Varied tiny runs, to show that a change of structure changes no bit of any result.

    python -m tests.recorded_runs record /tmp/before      # on the commit before the change
    python -m tests.recorded_runs compare /tmp/before     # on the change; names may follow, to run only those

Bits depend on the processor and on torch, so a record is made anew on each machine, and none is committed.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint

from tests import gpu_on_cpu, tiny, tiny_vlm
from tests.launcher import read_lines, train, untimed
from tests.test_hybrid import make_hybrid

STEPS = "--train-iters 4 --lr 1e-3 --seq-length 128 --grpo-kl-beta 0.1"
LIVE = f"{STEPS} --grpo-prompts-per-step 4 --grpo-group-size 4 --rl-max-new-tokens 8 --rl-prompts-per-eval 4"
TOY, COIN = (f"{LIVE} --rl-reward-workers 1 --langrl-env-config {name}/env.yaml" for name in ("toy", "coin"))
REPLAY = f"{STEPS} --rl-replay-rollouts rollouts"
TURNS = """
from megatron_rl.envs import DatasetAgent

class Turns(DatasetAgent):
    async def episode(self, episode):
        first = await episode.generate(max_new_tokens=3)
        episode.reply("more")
        second = await episode.generate(max_new_tokens=3)
        return sum(c.isdigit() for c in first.text + second.text)
"""

# Name: (ranks, flags, what each rank calls first). A run with --exit-interval is continued to its end.
RUNS = {
    "grpo": (1, f"--hf-model llama {TOY} --eval-interval 2 --rl-inference-logprobs-is-correction", None),
    "dapo-dp2": (2, f"--hf-model llama {COIN} --rl-algorithm dapo --use-distributed-optimizer", None),
    "gspo-tp2": (2, f"--hf-model qwen3 {TOY} --rl-algorithm gspo --tensor-model-parallel-size 2", None),
    "cispo-cp2": (2, f"--hf-model llama {REPLAY} --rl-algorithm cispo --context-parallel-size 2", None),
    "oreal-pp2": (
        2,
        f"--hf-model llama {COIN} --rl-algorithm oreal --oreal-freeze-steps 1 --rl-reward-model-lr 1e-2 "
        "--pipeline-model-parallel-size 2 --exit-interval 2",
        None,
    ),
    "prime": (1, f"--hf-model llama {COIN} --rl-algorithm prime --no-rl-filter-cut-off --prime-batch-size 8", None),
    "experts-ep2": (2, f"--hf-model moe {TOY} --expert-model-parallel-size 2 --moe-enable-routing-replay", None),
    "lora-bf16": (1, f"--hf-model qwen3 {TOY} --rl-lora-rank 3 --bf16 --rl-default-top-k 20", None),
    "lag-bank": (
        1,
        f"--hf-model llama {TOY} --grpo-iterations 1 --rl-partial-rollouts --rl-generation-lag 1 "
        "--rl-ratio-against generator --rl-durable-rollout-bank --exit-interval 2",
        None,
    ),
    "hybrid": (1, f"--hf-model hybrid {COIN} --rl-offload-optimizer-during-inference", None),
    "images": (1, f"--hf-model vlm {LIVE} --rl-reward-workers 1 --langrl-env-config pictures/env.yaml", None),
    "turns": (1, f"--hf-model llama {LIVE} --rl-reward-workers 1 --langrl-env-config toy/turns.yaml", None),
    "unpacked": (1, f"--hf-model llama {REPLAY} --no-rl-use-sequence-packing --global-batch-size 8", None),
    "graphs": (
        1,
        f"--hf-model qwen3 {TOY} --cuda-graph-impl local --inference-dynamic-batching-num-cuda-graphs 2 "
        "--cuda-graph-warmup-steps 1",
        gpu_on_cpu.graphs,
    ),
}


def make_inputs(folder):
    tiny.make_model(folder / "llama")
    tiny.make_model(folder / "qwen3", "qwen3", head_dim=16, tie_word_embeddings=False)
    tiny.make_model(folder / "moe", "qwen3_moe", **tiny.EXPERTS, mlp_only_layers=[0])
    make_hybrid(folder / "hybrid")
    tiny_vlm.make_model(folder / "vlm")
    tiny.make_environment(folder / "toy")
    tiny.make_coin_environment(folder / "coin")
    tiny_vlm.make_environment(folder / "pictures")
    tiny.record(folder / "rollouts", *(tiny.awkward_rollouts(seed) for seed in range(4)))
    (folder / "toy" / "turns.py").write_text(TURNS)
    (folder / "toy" / "turns.yaml").write_text("- agent_type: turns.py:Turns\n  agent_args: {dataset: train.jsonl}\n")


def digests(tensors):
    raw = {name: tensor.contiguous().flatten().view(torch.uint8).numpy() for name, tensor in tensors.items()}
    return {name: hashlib.sha256(data).hexdigest()[:16] for name, data in raw.items()}


def checkpoint_tensors(folder):
    """The weights and the optimizer's state."""
    reader = checkpoint.FileSystemReader(folder)
    entries = reader.read_metadata().state_dict_metadata
    sized = {name: entry for name, entry in entries.items() if hasattr(entry, "size")}
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in sized.items()}
    checkpoint.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def results(inputs, name):
    ranks, flags, before = RUNS[name]
    with tempfile.TemporaryDirectory(dir=inputs, prefix="run-") as scratch:
        for each in inputs.iterdir():
            if not each.name.startswith("run-"):
                Path(scratch, each.name).symlink_to(each)
        for _ in range(2 if "--exit-interval" in flags else 1):
            run = train(Path(scratch, "run"), flags, ranks=ranks, before=before)
        found = {"metrics": dict(enumerate(untimed(run)))}
        for path in sorted(run.folder.rglob("*")):
            place = str(path.relative_to(run.folder))
            if path.name == ".metadata":
                found[place] = digests(checkpoint_tensors(path.parent))
            elif path.suffix == ".safetensors":
                found[place] = digests(load_file(path))
            elif path.name == "state.json":
                found[place] = json.loads(path.read_text())
            elif path.suffix == ".jsonl" and path.name.startswith("iter_"):
                found[place] = dict(enumerate(read_lines(path)))
        return json.loads(json.dumps(found))


def differences(old, new, place):
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in old | new for line in differences(old.get(key), new.get(key), f"{place}/{key}")]
    return [] if json.dumps(old) == json.dumps(new) else [f"{place}: {old!s:.80} became {new!s:.80}"]


def main():
    action, folder, *names = sys.argv[1:]
    folder, failed = Path(folder).resolve(), False
    if action == "record" and not names:
        make_inputs(folder / "inputs")
    for name in names or RUNS:
        found, path = results(folder / "inputs", name), folder / f"{name}.json"
        if action == "record":
            path.write_text(json.dumps(found))
            print(f"{name}: recorded {sum(map(len, found.values()))} tensors and lines")
        else:
            changed = differences(json.loads(path.read_text()), found, name)
            print("\n".join(changed[:10]) or f"{name}: the same, bit for bit")
            failed |= bool(changed)
    sys.exit(failed)


if __name__ == "__main__":
    main()
