"""The batch scripts on a real two-node cluster. `make test-slurm` starts one and runs this file."""

import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.launcher import free_port, read_lines
from tests.test_launch import (
    AWKWARD,
    LOCAL,
    PREFLIGHT,
    PRINT_ARGUMENTS,
    ROOT,
    SBATCH,
    arguments,
    environment,
    run,
    wait_until,
    write_script,
)

ITERATIONS = 6
# Rewards wait while the file "hold" exists, from the third step on, so that a signal finds the run in the middle.
HELD_REWARD = """
import pathlib, time
unheld = digits

def digits(completions, **other):
    metrics = pathlib.Path({folder!r}, "run", "metrics.jsonl")
    while pathlib.Path({folder!r}, "hold").exists() and metrics.exists() and metrics.read_text().count("\\n") > 2:
        pathlib.Path({folder!r}, "held").touch()
        time.sleep(0.05)
    return unheld(completions)
"""
SAVES_ON_SIGTERM = """
trap 'echo "stopped 1" >"$MEGATRON_RL_STATUS_FILE"; exit 0' TERM
echo up
while true; do sleep 0.1; done"""


def slurm(*words):
    return subprocess.check_output(words, text=True)


@dataclass
class Job:
    number: str
    folder: Path

    @property
    def log(self):
        path = self.folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", slurm("scontrol", "show", "job", self.number))[1]

    def outcome(self):
        """Its last state, and how often it was requeued."""
        wait_until(lambda: self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING"), 180)
        return self.field("JobState"), int(self.field("Restarts"))


@pytest.fixture
def submit(tmp_path):
    ours = "SLURM_CONF" in os.environ and "ClusterName=loopback" in Path(os.environ["SLURM_CONF"]).read_text()
    assert ours, "these tests are for the cluster that `make test-slurm` starts"
    jobs = []

    def submit(*words, options=(), script=SBATCH, **variables):
        env = environment(tmp_path, GLOO_SOCKET_IFNAME="lo", MASTER_PORT=free_port(), OMP_NUM_THREADS=1, **variables)
        words = ["sbatch", "--parsable", "--nodes", "2", *options, script, *map(str, words)]
        jobs.append(Job(subprocess.check_output(words, cwd=tmp_path, env=env, text=True).strip(), tmp_path))
        return jobs[-1]

    yield submit
    for job in jobs:
        slurm("scancel", "--quiet", job.number)
        print(job.log)  # pytest shows it after a failure


def test_a_signalled_run_requeues_and_ends_as_an_uninterrupted_one(tmp_path, submit, model, env):
    env = shutil.copytree(env.parent, tmp_path / "env") / env.name
    with (env.parent / "reward.py").open("a") as reward:
        reward.write(HELD_REWARD.format(folder=str(tmp_path)))
    command = [ROOT / "examples" / "quickstart" / "train.sh", "--hf-model", model, "--langrl-env-config", env]
    command += f"--train-iters {ITERATIONS} --lr 1e-3 --seq-length 128 --rl-prompts-per-eval 4".split()
    whole = run(tmp_path, LOCAL, *command, "--rl-output-dir", "whole", RANKS=2, OMP_NUM_THREADS=1)
    assert whole.returncode == 0, whole.stdout + whole.stderr

    (tmp_path / "hold").touch()
    job = submit(*command, "--rl-output-dir", "run")
    wait_until((tmp_path / "held").exists, 120)
    slurm("scancel", "--batch", "--signal", "USR1", job.number)
    wait_until(lambda: f"STEP {job.number}.0 ON node1 CANCELLED" in job.log)  # SLURM's words for a SIGTERM
    (tmp_path / "hold").unlink()

    assert job.outcome() == ("COMPLETED", 1)
    assert 2 <= int(re.search(r"the run stopped; requeueing from step (\d+)", job.log)[1]) < ITERATIONS
    assert job.log.count("on node[1-2]") == 2 and job.log.endswith("finished\n")
    assert [line["iteration"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")] == [*range(ITERATIONS + 1)]
    requeued, uninterrupted = (
        load_file(next((tmp_path / name / "hf" / f"iter_{ITERATIONS:07d}").glob("*.safetensors")))
        for name in ("run", "whole")
    )
    torch.testing.assert_close(requeued, uninterrupted, rtol=0, atol=0)
    start = load_file(model / "model.safetensors")
    assert not any(torch.equal(requeued[name], start[name]) for name in start)


def test_a_dead_generator_rank_ends_the_job_and_the_requeue_continues_it(tmp_path, submit, model, env):
    env = shutil.copytree(env.parent, tmp_path / "env") / env.name
    with (env.parent / "reward.py").open("a") as reward:
        reward.write(HELD_REWARD.format(folder=str(tmp_path)))
    recipe = write_script(tmp_path / "run.sh", 'echo "$SLURMD_NODENAME $$" >"rank.$SLURM_PROCID"; exec "$@"')
    command = [ROOT / "examples" / "quickstart" / "train.sh", "--hf-model", model, "--langrl-env-config", env]
    command += f"--train-iters {ITERATIONS} --lr 1e-3 --seq-length 128 --eval-iters 0 --rl-output-dir run".split()
    command += ["--rl-generator-ranks", 1, "--rl-partial-rollouts", "--rl-generation-lag", 1, "--save-interval", 2]
    command += ["--rl-inference-logprobs-is-correction", "--grpo-prompts-per-step", 2, "--grpo-group-size", 4]
    (tmp_path / "hold").touch()
    job = submit(recipe, *command, options=["--ntasks-per-node", "1"])
    wait_until((tmp_path / "held").exists, 180)
    node, process = (tmp_path / "rank.1").read_text().split()
    os.kill(int(process), signal.SIGKILL)
    (tmp_path / "hold").unlink()

    assert node == "node2" and job.outcome() == ("COMPLETED", 1)
    assert re.search(r"requeueing from step [24]", job.log) and "Traceback" not in job.log
    steps = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [line["iteration"] for line in steps] == [*range(1, ITERATIONS + 1)]
    assert max(line["rl/staleness_max"] for line in steps) == 1


def test_a_generation_node_outlives_its_server_and_a_requeue(tmp_path, submit, model, env):
    env = shutil.copytree(env.parent, tmp_path / "env") / env.name
    with (env.parent / "reward.py").open("a") as reward:
        reward.write(HELD_REWARD.format(folder=str(tmp_path)))
    server = write_script(
        tmp_path / "serve.sh",
        f'echo "$SLURMD_NODENAME $VLLM_SERVER_DEV_MODE $$" >>servers; PYTHONPATH={ROOT} '
        f'exec {sys.executable} -m tests.vllm_stand_in {model} "$@"',
    )
    command = [ROOT / "examples" / "quickstart" / "train.sh", "--hf-model", model, "--langrl-env-config", env]
    command += f"--train-iters {ITERATIONS} --lr 1e-3 --seq-length 128 --eval-iters 0 --rl-output-dir run".split()
    command += ["--grpo-prompts-per-step", 2, "--grpo-group-size", 4]
    (tmp_path / "hold").touch()
    job = submit(*command, options=["--ntasks-per-node", "2"], GENERATOR_NODES=1, GENERATOR_COMMAND=server)
    wait_until((tmp_path / "held").exists, 180)
    os.kill(int((tmp_path / "servers").read_text().split()[2]), signal.SIGKILL)
    wait_until(lambda: "was restarted" in job.log, 120)
    slurm("scancel", "--batch", "--signal", "USR1", job.number)
    wait_until(lambda: "ON node1 CANCELLED" in job.log)
    assert "generator" in slurm("squeue", "--noheader", "--steps", "--format", "%j")
    (tmp_path / "hold").unlink()

    assert job.outcome() == ("COMPLETED", 1)
    assert job.log.count("2 ranks on") == 2
    assert [line.split()[:2] for line in (tmp_path / "servers").read_text().splitlines()] == [["node2", "1"]] * 3
    steps = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [line["iteration"] for line in steps] == [*range(1, ITERATIONS + 1)]
    assert max(line.get("rl/logprob_mismatch_max", 0) for line in steps) < 1e-3


def test_a_reference_node_is_named_to_the_run(tmp_path, submit):
    recipe = write_script(tmp_path / "run.sh", f"until [[ -s served ]]; do sleep 0.1; done; {PRINT_ARGUMENTS}")
    server = write_script(
        tmp_path / "serve.sh", 'echo "$SLURMD_NODENAME ${VLLM_SERVER_DEV_MODE:-0} $*" >served; sleep 600'
    )
    job = submit(recipe, options=["--ntasks-per-node", "1"], REFERENCE_NODES=1, REFERENCE_COMMAND=server)
    assert job.outcome() == ("COMPLETED", 0)
    *words, port = (tmp_path / "served").read_text().split()
    assert words == ["node2", "0", "--host", "127.0.0.1", "--port"]
    assert arguments(tmp_path / "arguments.0") == ["--rl-reference-url", f"http://127.0.0.1:{port}"]
    assert not (tmp_path / "arguments.1").exists()


@pytest.mark.parametrize("script", [SBATCH, PREFLIGHT], ids=["train", "preflight"])
@pytest.mark.parametrize(
    ("options", "cpus", "megabytes"), [("", 8, 448 * 1024), ("--cpus-per-task 3 --mem 10G", 3, 10 * 1024)]
)
def test_ranks_get_cpus_and_memory_unless_the_command_says_otherwise(
    tmp_path, submit, script, options, cpus, megabytes
):
    write_script(tmp_path / "bin" / "megatron-rl", 'echo "granted $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE"')
    words = ["megatron-rl"] if script == SBATCH else []
    job = submit(*words, options=["--ntasks-per-node", "2", *options.split()], script=script)
    assert job.outcome() == ("COMPLETED", 0)
    assert re.findall("granted .*", job.log) == [f"granted {2 * cpus} {megabytes}"] * 4


def test_a_server_gets_all_that_the_job_has_on_its_node(tmp_path, submit):
    """From 23.11 sbatch itself sets SLURM_TRES_PER_TASK, and srun reads it."""
    recipe = write_script(tmp_path / "run.sh", "until [[ -s served ]]; do sleep 0.1; done")
    granted = "$SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE ${SLURM_TRES_PER_TASK:-unset}"
    server = write_script(tmp_path / "serve.sh", f'echo "{granted}" >served; sleep 600')
    variables = {"SLURM_TRES_PER_TASK": "cpu=8", "SRUN_CPUS_PER_TASK": 8}
    job = submit(recipe, options=["--ntasks-per-node", "4"], GENERATOR_NODES=1, GENERATOR_COMMAND=server, **variables)
    assert job.outcome() == ("COMPLETED", 0)
    assert (tmp_path / "served").read_text().split() == ["32", str(448 * 1024), "unset"]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"GENERATOR_NODES": 1}, "set both GENERATOR_NODES and GENERATOR_COMMAND"),
        ({"GENERATOR_NODES": 2, "GENERATOR_COMMAND": "true"}, "no node to train on"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(submit, variables, words):
    job = submit("true", **variables)
    assert job.outcome() == ("FAILED", 0) and words in job.log


def test_a_job_without_progress_stops_at_the_bound_whoever_requeues_it(tmp_path, submit):
    """SLURM ends the first attempt, as in a pre-emption. In the others one rank dies and one would wait for ever."""
    body = "echo up; [[ -n ${SLURM_RESTART_COUNT:-} && $SLURM_PROCID == 1 ]] && kill -KILL $$; exec sleep 600"
    job = submit(write_script(tmp_path / "run.sh", body), SLURM_WAIT=1)
    wait_until(lambda: job.log.count("up\n") == 2)
    slurm("scontrol", "requeue", job.number)
    assert job.outcome() == ("FAILED", 2)
    assert "giving up: 3 attempts in a row saved no checkpoint after step 0" in job.log.splitlines()[-1]


def test_a_refused_run_is_not_requeued(submit, model):
    flags = "--hf-model", model, "--langrl-env-config", "missing.yaml", "--train-iters", 1, "--lr", 1e-3
    job = submit("megatron-rl", "train", *flags)
    assert job.outcome() == ("FAILED", 0) and job.field("ExitCode") == "2:0"
    assert "missing.yaml" in job.log and "not requeued" in job.log.splitlines()[-1]


def test_a_cancelled_job_is_not_requeued(tmp_path, submit):
    job = submit(write_script(tmp_path / "run.sh", SAVES_ON_SIGTERM))
    wait_until(lambda: job.log.count("up\n") == 2)
    slurm("scancel", job.number)
    assert job.outcome() == ("CANCELLED", 0) and "SLURM is ending this attempt" in job.log


def test_flags_reach_both_nodes_intact(tmp_path, submit):
    job = submit(write_script(tmp_path / "a recipe.sh", PRINT_ARGUMENTS), *AWKWARD)
    assert job.outcome() == ("COMPLETED", 0)
    assert [arguments(tmp_path / f"arguments.{rank}") for rank in range(2)] == [AWKWARD, AWKWARD]


@pytest.mark.usefixtures("submit")
def test_plain_srun_finds_the_first_nodes_address(tmp_path):
    """This cluster's node names, like those of many, mean nothing to the network."""
    code = """from megatron_rl.runtime.launch import Launch; import os
print(Launch.from_environment(), os.environ["MASTER_ADDR"])"""
    result = run(tmp_path, "srun", "--nodes", "2", sys.executable, "-c", code)
    assert sorted(result.stdout.splitlines()) == [f"Launch(rank={rank}, world_size=2) 127.0.0.1" for rank in range(2)]


def test_preflight_checks_two_nodes_and_a_skip_fails_the_job(tmp_path, submit):
    flags = "--size tiny --checks gradients,refit,graphs --bf16 --use-distributed-optimizer"
    job = submit(*flags.split(), script=PREFLIGHT)
    assert job.outcome() == ("FAILED", 0) and job.field("ExitCode") == "1:0"
    outcomes = re.findall(r"^(\w+) +(\w+), on local layers", job.log, re.MULTILINE)
    assert outcomes == [("passed", "gradients"), ("passed", "refit"), ("skipped", "graphs")]
    assert [path.read_text().count("2 ranks on") for path in tmp_path.glob("runs/preflight-*/*/output/0.txt")] == [1, 1]
