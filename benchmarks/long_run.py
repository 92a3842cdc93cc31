"""200 steps on a tiny model, with evaluation, the bank and saving: do memory and step time stay flat?"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests import tiny

# The rate is small, so that responses keep their length and each step is the same work.
FLAGS = """
    --train-iters 200 --lr 1e-6 --grpo-prompts-per-step 8 --grpo-group-size 4 --grpo-iterations 1
    --rl-max-new-tokens 16 --save-interval 20 --eval-interval 20 --async-save --rl-durable-rollout-bank
    --rl-keep-checkpoints 2 --rl-keep-rollouts 10"""

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    inputs = "--hf-model", tiny.make_model(folder / "model"), "--langrl-env-config", tiny.make_environment(folder)
    command = sys.executable, "-m", "megatron_rl", "train", *inputs, "--rl-output-dir", folder / "run"
    subprocess.run([*command, *FLAGS.split(), *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
    steps = list(map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines()))[1:]

print("steps     median step  peak memory")
for first in range(0, len(steps), 40):
    part = steps[first : first + 40]
    seconds, memory = statistics.median(line["time/step"] for line in part), part[-1]["memory/peak_gb"]
    print(f"{first + 1:3}–{first + len(part):3}   {seconds:.3f} s      {1000 * memory:.0f} MB")
