"""Every parallel layout, on real gloo processes, against one rank."""

import os

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import oracle, tiny
from tests.launcher import train
from tests.test_gradients import EVERY_TERM

TP2, PP2, CP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2", "--context-parallel-size 2"
SP, EP2 = f"{TP2} --sequence-parallel", "--expert-model-parallel-size 2"
VIRTUAL = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 4000"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"

# With these settings Adam's update is −g/(|g| + 5): one to one, so the weights give the gradient back.
INVERTIBLE_ADAM = (
    "--lr 1 --lr-decay-style constant --adam-beta1 0 --adam-beta2 0 --adam-eps 5 --weight-decay 0 --clip-grad 1e9 "
    "--rl-export-hf-interval 1"
)
STEPS = f"--train-iters 2 --grpo-iterations 1 --global-batch-size 8 --seq-length 48 {EVERY_TERM} {INVERTIBLE_ADAM}"
LAYOUT_DEPENDENT = ("time/", "throughput/", "memory/", "rl/bins", "rl/computed_tokens", "rl/clipped_share_worst_rank")


def weights(folder):
    return {name: tensor.double() for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def exported(run, iteration):
    return weights(run.folder / "hf" / f"iter_{iteration:07d}")


def gradients(run, model, iteration):
    before, after = exported(run, iteration - 1) if iteration > 1 else weights(model), exported(run, iteration)
    return {name: 5 * (update := before[name] - after[name]) / (1 - update.abs()) for name in before}


def assert_same_record(run, single, ignored=LAYOUT_DEPENDENT):
    for line, expected in zip(run.metrics, single.metrics, strict=True):
        assert line.keys() == expected.keys()
        for name in (name for name in line if not name.startswith(ignored)):
            assert line[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-7), name


def assert_same_training(run, single, model):
    assert_same_record(run, single)
    errors = [oracle.assert_same_tensors(gradients(run, model, i), gradients(single, model, i)) for i in (1, 2)]
    after = oracle.assert_same_tensors(exported(run, 2), exported(single, 2))
    print(f"worst relative errors: gradients {max(errors):.1e}, weights {after:.1e}")


@pytest.fixture(scope="module")
def cases(tmp_path_factory, model, moe_model, other_model, recorded):
    """Each case's model, flags and one-rank run."""
    lone = [
        {"group": 0, "prompt_tokens": list(range(4, 44)), "response_tokens": [tiny.STOP], "reward": reward}
        | ({} if reward else {"loss_mask": [0]})
        for reward in (1, 0, 0, 0)
    ]
    lone_files = tiny.record(tmp_path_factory.mktemp("lone"), lone, lone)
    three = [
        {"group": 0, "prompt_tokens": [5 + n] * 30, "response_tokens": [9 + n] * (3 + 4 * n), "reward": n}
        | ({} if n else {"loss_mask": [0] * 3})
        for n in range(4)
    ]
    three_files = tiny.record(tmp_path_factory.mktemp("three"), three, three)
    qwen3 = tiny.make_model(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=16, tie_word_embeddings=False)
    table = {
        "dense": (model, "--rl-reference-model", other_model, "--rl-replay-rollouts", recorded),
        "one token": (model, "--global-batch-size 4 --rl-replay-rollouts", lone_files),
        "three bins": (model, "--global-batch-size 4 --rl-replay-rollouts", three_files),
        "qwen3": (qwen3, "--rl-replay-rollouts", recorded),
        "moe": (moe_model, "--rl-replay-rollouts", recorded),
    }
    singles = {}

    def case(name):
        flags = STEPS, "--hf-model", *table[name]
        if name not in singles:
            singles[name] = train(tmp_path_factory.mktemp("single") / "run", *flags)
        return table[name][0], flags, singles[name]

    return case


def test_the_one_rank_run_matches_autograd(cases, other_model):
    """Ties the matrix below, and its way of reading gradients, to an independent computation."""
    model, _, single = cases("dense")
    rollouts = tiny.awkward_rollouts()
    batch = list(zip(rollouts, oracle.advantages(rollouts), strict=True))[:8]
    options = {"low": 0.1, "high": 0.2, "beta": 0.3, "eta": 0.5, "temperature": 0.7, "cap": 1.5}
    ((_, expected, _),) = oracle.descend(model, other_model, [batch], 0, **options)
    oracle.assert_same_tensors(gradients(single, model, 1), expected)


MATRIX = {
    "DP2": ("dense", 2, ""),
    "DP2 overlapped distributed optimizer": ("dense", 2, OVERLAP),
    "DP2 fifo": ("dense", 2, "--rl-sequence-packing-algo fifo --no-rl-prefix-sharing"),
    "DP2 round-robin unpacked": ("dense", 2, "--rl-sequence-packing-algo round-robin --no-rl-use-sequence-packing"),
    "DP2 one token": ("one token", 2, ""),
    "DP2 three bins": ("three bins", 2, OVERLAP),
    "TP2": ("dense", 2, TP2),
    "TP2 SP": ("dense", 2, f"{SP} --make-vocab-size-divisible-by 8"),
    "TP4 with two key-value heads": ("dense", 4, "--tensor-model-parallel-size 4 --make-vocab-size-divisible-by 16"),
    "TP2 qwen3": ("qwen3", 2, f"{TP2} --make-vocab-size-divisible-by 8"),
    "TP2 SP qwen3": ("qwen3", 2, f"{SP} --recompute-granularity selective"),
    "PP2": ("dense", 2, PP2),
    "PP2 uneven": ("qwen3", 2, f"{PP2} --decoder-first-pipeline-num-layers 3"),
    "PP2 virtual": ("dense", 2, VIRTUAL),
    "PP2 virtual one token": ("one token", 2, VIRTUAL),
    "CP2": ("dense", 2, CP2),
    "CP2 one token": ("one token", 2, CP2),
    "CP4": ("dense", 4, "--context-parallel-size 4"),
    "CP4 one token": ("one token", 4, "--context-parallel-size 4"),
    "EP2 alltoall": ("moe", 2, f"{EP2} --moe-token-dispatcher-type alltoall"),
    "EP2 allgather": ("moe", 2, f"{EP2} --moe-token-dispatcher-type allgather"),
    "EP2 TP2 overlapped": ("moe", 4, f"{EP2} {TP2} {OVERLAP} {RECOMPUTE}"),
    "EP2 CP2 PP2": ("moe", 4, f"{EP2} {CP2} {PP2} --moe-token-dispatcher-type allgather"),
    "DP2 PP2 virtual overlapped": ("dense", 4, f"{VIRTUAL} {OVERLAP} {RECOMPUTE}"),
    "DP2 PP2 virtual overlapped, a head in its own bucket": ("qwen3", 4, f"{VIRTUAL} {OVERLAP} --ddp-bucket-size 100"),
    "TP2 PP2 CP2": ("dense", 8, f"{SP} {PP2} {CP2} {OVERLAP} {RECOMPUTE} --make-vocab-size-divisible-by 8"),
}


@pytest.mark.parametrize(("case", "ranks", "layout"), MATRIX.values(), ids=MATRIX)
def test_loss_gradients_and_weights_equal_one_ranks(out, cases, case, ranks, layout):
    model, flags, single = cases(case)
    assert_same_training(train(out, *flags, layout, ranks=ranks), single, model)


LIVE = (
    "--grpo-prompts-per-step 3 --grpo-group-size 4 --grpo-iterations 1 --rl-max-new-tokens 10 --seq-length 64 "
    "--train-iters 3 --lr 0.3 --adam-eps 1 --grpo-kl-beta 0.1 --rl-prompts-per-eval 3 --eval-interval 2"
)
VERIFY = "--rl-verify-model-weights-swap"
REPLAY = "--moe-enable-routing-replay"
LIVE_MATRIX = {
    "DP2": ("dense", 2, OVERLAP),
    "TP2": ("dense", 2, TP2),
    "TP2 SP": ("dense", 2, SP),
    "PP2": ("dense", 2, PP2),
    "PP2 virtual": ("dense", 2, f"{VIRTUAL} {VERIFY}"),
    "CP2": ("dense", 2, f"{CP2} {VERIFY} {OVERLAP}"),
    "TP2 to PP2": (
        "dense",
        2,
        f"{SP} --rl-inference-tensor-model-parallel-size 1 --rl-inference-pipeline-model-parallel-size 2",
    ),
    "uneven PP2 to TP2": (
        "dense",
        2,
        f"{PP2} --decoder-last-pipeline-num-layers 1 --rl-inference-pipeline-model-parallel-size 1 "
        f"--rl-inference-tensor-model-parallel-size 2 --refit-execution-batch-bytes 9000 {VERIFY}",
    ),
    "EP2 alltoall": ("moe", 2, f"{EP2} {REPLAY}"),
    "EP2 allgather": ("moe", 2, f"{EP2} {REPLAY} --moe-token-dispatcher-type allgather"),
    "EP2 to EP1": ("moe", 2, f"{EP2} --rl-inference-expert-model-parallel-size 1"),
    "TP2 to EP2": (
        "moe",
        2,
        f"{TP2} {REPLAY} --rl-inference-tensor-model-parallel-size 1 --rl-inference-expert-model-parallel-size 2",
    ),
    "EP2 TP2 PP2": ("moe", 4, f"{EP2} {TP2} {PP2} --expert-tensor-parallel-size 1 {REPLAY} {RECOMPUTE}"),
    "EP2 CP2 PP2 virtual": ("moe", 4, f"{EP2} {CP2} {VIRTUAL} {REPLAY} {VERIFY}"),
}


@pytest.fixture(scope="module")
def live_singles(tmp_path_factory, model, moe_model, env):
    flags = {
        name: ("--hf-model", each, "--langrl-env-config", env, LIVE)
        for name, each in (("dense", model), ("moe", moe_model))
    }
    return {name: (own, train(tmp_path_factory.mktemp("live") / "run", *own)) for name, own in flags.items()}


@pytest.mark.parametrize(("case", "ranks", "layout"), LIVE_MATRIX.values(), ids=LIVE_MATRIX)
def test_live_training_samples_and_records_what_one_rank_does(out, live_singles, case, ranks, layout):
    flags, single = live_singles[case]
    run = train(out, *flags, layout, ranks=ranks)
    mismatch = [line["rl/logprob_mismatch_max"] for line in run.steps]
    print(f"worst mismatch {max(mismatch):.1e}")
    assert max(mismatch) < 1e-4 and run.steps[-1]["rl/kl_term"] > 1e-3
    for step in (1, 2, 3):
        assert [r["response_tokens"] for r in run.rollouts(step)] == [
            r["response_tokens"] for r in single.rollouts(step)
        ]
    assert_same_record(run, single, (*LAYOUT_DEPENDENT, "rl/logprob_mismatch"))
    assert ("refit verified" in run.out) == (VERIFY in layout)

    shown = [
        [line.split("  lr ")[0].split("  loss")[0] for line in each.outs[0].splitlines() if "step " in line]
        for each in (run, single)
    ]
    assert shown[0] == shown[1] and not any(run.outs[1:]) and not run.err
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for name in ("lm loss", "rl/reward_mean", "grad_norm", "eval/toy/pass@1"):
        assert [e.value for e in events.Scalars(name)] == pytest.approx([m[name] for m in run.metrics if name in m])


def halve_a_refitted_weight():
    from megatron_rl.generation.megatron.inference_model import InferenceModel

    refit = InferenceModel.refit

    def faulty(self):
        refit(self)
        if os.environ["RANK"] == "1":
            self.model.decoder.final_layernorm.weight /= 2

    InferenceModel.refit = faulty


def test_verification_catches_a_bad_refit_on_any_replica(out, live_singles):
    run = train(out, *live_singles["dense"][0], CP2, VERIFY, ranks=2, check=False, before=halve_a_refitted_weight)
    assert run.statuses == [1, 1] and "after the refit" in run.err


def srun_variables(rank, ranks, port):
    step = {"SLURM_STEP_NUM_TASKS": ranks, "SLURM_NTASKS": ranks, "SLURM_STEP_NUM_NODES": 1, "SLURM_JOB_ID": 7}
    return step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "MASTER_PORT": port}


def test_ranks_are_found_from_slurms_variables(out, cases):
    model, flags, single = cases("dense")
    assert_same_training(train(out, *flags, PP2, ranks=2, variables=srun_variables), single, model)
