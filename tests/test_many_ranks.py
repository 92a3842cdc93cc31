"""What one of many ranks sees: full bins, even work, and none of the tokens that it does not train on."""

import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from benchmarks.many_ranks import Workload, plan_figures, plan_of, traffic
from megatron_rl.device.patching import wrap
from megatron_rl.errors import UserError
from megatron_rl.rollouts import recorder
from tests import tiny
from tests.launcher import train
from tests.test_packing import shapes_of


@pytest.mark.parametrize(
    "workload",
    [
        Workload(6000, 200, 8, 32768),
        Workload(6000, 2000, 16, 32768),
        Workload(6000, 200, 16, 65536),
        Workload(None, 200, 8, 32768),
        Workload(None, 200, 16, 65536),
    ],
    ids=str,
)
def test_bins_are_full_and_ranks_have_equal_work(workload):
    workload = replace(workload, rollouts=8192, ranks=16)  # so many bins a rank that rounding them up costs little
    prompts, responses = workload.lengths()
    plan = plan_of(workload.packer, shapes_of(*zip(prompts.tolist(), responses.tolist(), strict=True)))
    figures = plan_figures(workload, plan)
    assert figures["fullness"] >= 0.97 and figures["cost_spread"] <= 0.03
    assert figures["repeated_share"] <= figures["repeated_share_bound"] + 0.02


def test_a_rank_receives_only_summaries_and_what_it_trains_on():
    workload = Workload(None, 20, 8, 8192, limit=8192, rollouts=512, ranks=16)
    short, long = traffic(replace(workload, shrink_others=8)), traffic(workload)
    assert long["others_tokens"] > 7.9 * short["others_tokens"]
    assert long["gathered_bytes"] <= 1.05 * short["gathered_bytes"]  # a pickled length may take another byte
    assert long["sent_bytes"] <= 1.01 * short["sent_bytes"]
    assert long["received_bytes"] <= 17 * long["trained_tokens"]  # an id, a mask entry and a log-prob: 5 + 2 + 9


def _count_incoming_bytes():
    def counting(original):
        def call(incoming, *args, **kwargs):
            original(incoming, *args, **kwargs)
            size = sum(len(pickle.dumps(each)) for each in incoming) if isinstance(incoming, list) else incoming.nbytes
            with Path(f"incoming.{dist.get_rank()}").open("a") as file:
                print(size, file=file)

        return call

    for name in ("all_gather_object", "all_to_all_single", "recv_object_list"):
        wrap(f"torch.distributed:{name}", counting)


def test_on_real_ranks_the_first_gets_the_same_bytes_however_long_the_others_responses(tmp_path, model):
    """Rank 1's group has equal rewards. It is recorded and summarised, but nobody trains on it."""

    def incoming(length):
        rollouts = [
            {"group": group, "prompt_tokens": [5, 6], "response_tokens": [7 + n] * size, "reward": n * (1 - group)}
            | {"logprobs": [-4.5] * size}
            for group, size in enumerate((9, length))
            for n in range(4)
        ]
        folder = tmp_path / f"{length:03d}"
        flags = "--train-iters 1 --grpo-iterations 1 --grpo-kl-beta 0 --seq-length 256 --lr 1e-3 --hf-model", model
        replay = "--rl-replay-rollouts", tiny.record(folder / "recorded", rollouts)
        run = train(folder / "run", *flags, *replay, ranks=2, before=_count_incoming_bytes)
        assert [line["response_tokens"] for line in run.rollouts(1)] == [each["response_tokens"] for each in rollouts]
        return sum(map(int, (folder / "incoming.0").read_text().split()))

    assert incoming(64) == incoming(250) > 0  # pickle gives both lengths one byte, and both totals two


def write_on_threads(paths, pieces):
    """A thread for each rank. Returns what each raised."""
    barrier, said = threading.Barrier(len(paths), timeout=30), [None] * len(paths)

    def gather(rank, value):
        said[rank] = value
        barrier.wait()
        everyone = list(said)
        barrier.wait()
        return everyone

    with ThreadPoolExecutor(len(paths)) as pool:
        ranks = [SimpleNamespace(rank=rank, gather=functools.partial(gather, rank)) for rank in range(len(paths))]
        writes = [pool.submit(recorder.write_together, *own) for own in zip(paths, pieces, ranks, strict=True)]
        return [write.exception() for write in writes]


def test_ranks_write_their_pieces_of_one_file_in_order(tmp_path):
    pieces = [{}, {7: b"last\n", 0: b"first\n"}, {3: b"x" * 9000 + b"\n"}]
    assert write_on_threads([tmp_path / "file"] * 3, pieces) == [None] * 3
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first\n" + b"x" * 9000 + b"\nlast\n"]


def test_a_folder_that_is_not_shared_is_refused(tmp_path):
    errors = write_on_threads([tmp_path / "a" / "file", tmp_path / "b" / "file"], [{0: b"0\n"}, {1: b"1\n"}])
    assert all(isinstance(error, UserError) and "all nodes share" in str(error) for error in errors)
    assert not list((tmp_path / "a").iterdir())


def test_a_file_system_that_loses_a_writer_is_refused(tmp_path, monkeypatch):
    write = recorder._write
    monkeypatch.setattr(recorder, "_write", lambda path, placed: write(path, placed) if placed[0][0] else None)
    errors = write_on_threads([tmp_path / "file"] * 2, [{0: b"0\n"}, {1: b"1\n"}])
    assert all(isinstance(error, UserError) and "replaced another's" in str(error) for error in errors)
    assert not list(tmp_path.iterdir())
