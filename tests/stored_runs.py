"""Makes tests/stored/format_N.tar.xz, once for each format: python -m tests.stored_runs. Old ones are never remade.

It holds a PRIME run, of episodes that fork, that was signalled inside a rollout batch and then killed, with its
inputs and its rollout bank, and what the run gives when it is left alone.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

from megatron_rl.storage.files import FORMAT
from tests import tiny
from tests.disturb import at, terminate
from tests.launcher import command

FOLDER = Path(__file__).parent / "stored"
FLAGS = """
    --hf-model model --langrl-env-config env/env.yaml --rl-algorithm prime --rl-oversample-factor 1
    --no-rl-filter-cut-off --rl-reward-model-lr 1e-2 --grpo-prompts-per-step 2 --grpo-group-size 4 --global-batch-size 4
    --rl-max-new-tokens 8 --train-iters 4 --lr 1e-2 --adam-eps 1e-3 --rl-prompts-per-eval 2 --use-distributed-optimizer
    --rl-durable-rollout-bank"""
_AGENT = """
from megatron_rl.envs import DatasetAgent


class Forks(DatasetAgent):
    async def episode(self, episode):
        await episode.generate(max_new_tokens=3)
        await episode.chat([{"role": "user", "content": "again"}], max_new_tokens=2)
        episode.reward(0.25)
        episode.reply("go on")
        await episode.generate(max_new_tokens=2)
"""


def main():
    with tempfile.TemporaryDirectory(prefix="stored-run-") as name:
        root = Path(name)
        tiny.make_model(root / "model", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
        env = tiny.make_coin_environment(root / "env")
        env.write_text(env.read_text().replace("DatasetAgent", "forks.py:Forks"))
        (root / "env" / "forks.py").write_text(_AGENT)
        command(root / "whole", "train", FLAGS, "--rl-output-dir whole")
        command(root / "run", "train", FLAGS, "--rl-output-dir run", before=at("update", 1, terminate))
        command(root / "run", "train", FLAGS, "--rl-output-dir run", before=at("update", 2), check=False)
        for needless in ("run/logs", "run/tensorboard", "env/__pycache__"):
            shutil.rmtree(root / needless, ignore_errors=True)
        for lock in root.rglob(".lock"):
            lock.unlink()
        (root / "flags.txt").write_text(FLAGS)
        FOLDER.mkdir(exist_ok=True)
        with tarfile.open(FOLDER / f"format_{FORMAT}.tar.xz", "x:xz") as archive:
            for part in ("flags.txt", "model", "env", "run", "whole/metrics.jsonl", "whole/hf"):
                archive.add(root / part, part)


if __name__ == "__main__":
    main()
