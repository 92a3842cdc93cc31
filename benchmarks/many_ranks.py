"""Scheduling, advantages and packing of 65,536 rollouts, as rank 0 of 512 data-parallel ranks sees them.

One process runs the real `Scheduler`, `RolloutBuffer`, `RolloutManager` and `PackedBatch` on that rank's tokens.
Stand-ins: the generator returns ready-made tokens after one engine step for each, rewards take no time, and the
collectives supply the other ranks' pickled messages and count bytes. So no time on a network is measured.
"""

import contextlib
import functools
import pickle
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from megatron_rl.algorithms.grpo import GRPO
from megatron_rl.envs.agent import Agent
from megatron_rl.envs.mix import Entry, Mix
from megatron_rl.envs.prompting import Prompting
from megatron_rl.generation.protocol import Sampling
from megatron_rl.generation.scheduler import Limits, Scheduler
from megatron_rl.packing.bins import Sharding
from megatron_rl.packing.pieces import Piece
from megatron_rl.packing.plan import Packer
from megatron_rl.packing.shapes import SHAPE, Shape
from megatron_rl.rollout import Completion, Group, Prompt, Rollout
from megatron_rl.rollouts.buffer import Lag, RolloutBuffer
from megatron_rl.rollouts.data_cursor import Continuation, DataCursor, Schedule
from megatron_rl.rollouts.manager import RolloutManager
from megatron_rl.rollouts.recorder import RolloutRecorder
from megatron_rl.runtime.ranks import Ranks, ReplicaGroup
from megatron_rl.storage.state import Backlog, Position
from megatron_rl.training.batches import Batching, PackedBatch, Work

PAIR_COST = 2 * 4096 / (4096 * 3 * (4096 + 12288))  # Qwen3-8B's


@dataclass(frozen=True)
class Workload:
    median: int | None
    """Of log-normal responses, whose spread is partly their prompt's. None is uniform up to the limit."""
    prompt: int
    group_size: int
    bin_tokens: int
    limit: int = 32768
    rollouts: int = 65536
    ranks: int = 512
    shrink_others: int = 1
    """Divides the lengths of the other ranks' responses."""

    def __str__(self):
        kind = f"log-normal {self.median // 1000}k" if self.median else "uniform"
        return f"{kind}, prompts {self.prompt}, groups of {self.group_size}, bins {self.bin_tokens // 1024}k"

    def lengths(self):
        """([groups] of prompts, [groups, group size] of responses). Rank r holds groups r, r + ranks, …"""
        rng, shape = np.random.default_rng(0), (self.rollouts // self.group_size, self.group_size)
        prompts = rng.lognormal(np.log(self.prompt), 0.4, (shape[0], 1)).clip(1, self.limit // 4).astype(int)
        if self.median:
            responses = self.median * rng.lognormal(0, 0.7, prompts.shape) * rng.lognormal(0, 0.6, shape)
        else:
            responses = rng.uniform(0, 1, shape) * (self.limit - prompts)
        responses = responses.clip(1, self.limit - prompts)
        responses[np.arange(shape[0]) % self.ranks > 0] /= self.shrink_others
        return prompts[:, 0], np.ceil(responses).astype(int)

    @property
    def packer(self):
        return Packer(self.bin_tokens, 50, ranks=self.ranks, pair_cost=PAIR_COST)


WORKLOADS = [
    Workload(6000, 200, 8, 32768),
    Workload(6000, 2000, 16, 32768),
    Workload(6000, 200, 16, 65536),
    Workload(6000, 2000, 8, 65536),
    Workload(None, 200, 8, 32768),
    Workload(None, 200, 16, 65536),
    Workload(None, 2000, 16, 32768),
    Workload(2000, 200, 8, 32768),
]


def plan_of(packer, shapes):
    """Every rank's bins. A run takes only its own."""
    return list(map(packer.place(np.array(shapes, SHAPE)).bins_of, range(packer.ranks)))


def tokens_in(trees):
    return sum(tree[0].prompt_length + sum(shape.response_length - 1 for shape in tree) for tree in trees)


def attention_pairs(tree):
    prompt, branches = tree[0].prompt_length, [shape.response_length - 1 for shape in tree]
    return prompt * prompt // 2 + sum(prompt * length + length * length // 2 for length in branches)


def plan_figures(workload, plan):
    """Fullness is packed tokens over the room of all bins, fillers included. Padding is never counted."""
    prompts, responses = workload.lengths()
    needed, packed = int(prompts.sum() + (responses - 1).sum()), sum(tokens_in(bin) for bins in plan for bin in bins)
    one_each = workload.ranks * workload.bin_tokens
    trees = [[tree for bin in bins for tree in bin] for bins in plan]
    costs = [tokens_in(own) + PAIR_COST * sum(map(attention_pairs, own)) for own in trees]
    fewest_trees = np.ceil((responses - 1).sum(axis=1) / (workload.bin_tokens - prompts)).clip(1)
    return {
        "bins_a_rank": len(plan[0]),
        "fullness": packed / (len(plan[0]) * one_each),
        "fullness_bound": packed / (-(-packed // one_each) * one_each),  # ranks have equally many bins
        "repeated_share": 1 - needed / packed,
        "repeated_share_bound": float(((fewest_trees - 1) * prompts).sum() / packed),  # a group exceeds a bin
        "cost_spread": max(costs) / min(costs) - 1,
        "cut_off_share": float((prompts[:, None] + responses >= workload.limit).mean()),
    }


class _AtTheExchange(Exception):
    pass


class OtherRank(Ranks):
    """Keeps what a rank says, up to the shapes of its rollouts."""

    def __init__(self, rank):
        self.rank, self.said = rank, []

    def gather(self, value):
        self.said.append(pickle.dumps(value))
        if isinstance(value, tuple):
            raise _AtTheExchange
        return [value]


class FirstRank(Ranks):
    def __init__(self, size, said, sent):
        """`said` has the other ranks' messages for each gather, and `sent` their parts of the exchange."""
        self.rank, self.replica, self.size, self._replica_of, self.sharding = 0, 0, size, range(size), Sharding()
        self._said, self._sent, self.bytes, self.leads_replica = iter(said), sent, Counter(), True

    def gather(self, value):
        messages = [pickle.dumps(value), *next(self._said)]
        self.bytes["gathered"] += self.size * max(map(len, messages))  # torch pads them to the longest
        return list(map(pickle.loads, messages))

    def _all_to_all(self, parts):
        self.bytes.update(sent=len(bytearray().join(parts)), received=sum(map(len, [parts[0], *self._sent])))
        return [item for part in [parts[0], *self._sent] if part for item in pickle.loads(part)]


class Engine:
    """Samples a token for every request at each step."""

    def __init__(self, responses):
        self._responses, self._ending, self.tokens_sampled, self._steps = iter(responses), defaultdict(list), 0, 0

    def serving(self, *unused):
        return contextlib.nullcontext()

    def submit(self, request):
        tokens, logprobs = next(self._responses)
        self._ending[self._steps + len(tokens)].append(Completion(request.id, tokens, logprobs, "stop"))

    def step(self):
        self._steps += 1
        self.tokens_sampled += 1
        return self._ending.pop(self._steps, [])


def _scored(rubric, prompt, rollouts, own):
    for member, rollout in enumerate(rollouts):  # no advantage is 0, so every rollout is packed
        rollout.reward, rollout.correct, rollout.rewards = float(member % 2), bool(member % 2), {"a": member % 2}
    (done := Future()).set_result(rollouts)
    return done


def _tokens(count):
    rng = np.random.default_rng(count)
    return rng.integers(150_000, size=count).tolist(), (-rng.exponential(size=count)).astype(np.float32).tolist()


def _sampled(ranks, groups, number, round, iteration, backlog):
    """With the two gathers by which a live source decides whether to stop."""
    ranks.gather(False)
    ranks.gather([rollout.failure for group in groups for rollout in group.rollouts])
    return groups, backlog


def _nothing(*unused):
    return {}


class Step:
    """One rollout batch of a workload, with all that the other ranks would say."""

    def __init__(self, workload):
        self._workload, (self._prompts, self._responses) = workload, workload.lengths()
        self._schedule = Schedule(len(self._prompts), workload.group_size, workload.rollouts, 1, 2)
        self._algorithm = GRPO(max_new_tokens=workload.limit)
        self._own_responses = [_tokens(count) for count in self._responses[:: workload.ranks].flat]
        said = [self._said_by(rank) for rank in range(workload.ranks)]
        self._said = [*zip(*said[1:], strict=True), [pickle.dumps([Work(2**20, 2.0**30)])] * (workload.ranks - 1)]
        shapes = np.concatenate([pickle.loads(own[-1])[0] for own in said]).tolist()
        plan = plan_of(workload.packer, sorted(map(Shape._make, shapes)))
        self.figures = plan_figures(workload, plan)
        sent, prompt = defaultdict(list), functools.cache(lambda group: [group, *_tokens(self._prompts[group])[0][1:]])
        for shape in (s for bin in plan[0] for tree in bin for s in tree if s.holder):
            tokens, logprobs = _tokens(shape.response_length)
            rollout = Rollout(prompt(shape.group), tokens, None, [1] * len(tokens), logprobs, advantage=1.0)
            sent[shape.holder].append((shape, Piece.whole(rollout)))
        self._sent = list(map(pickle.dumps, sent.values()))

    def run(self, lag=0):
        """(For each phase, its wall and CPU seconds; bytes; this rank's batch)."""
        ranks, seconds = FirstRank(self._workload.ranks, self._said, self._sent), {}
        with _timed(seconds, "scheduling"):
            self._groups = self._sample(Lag(lag))
        with _timed(seconds, "advantages"):
            batch = self._next_batch(ranks, self._groups)
        with _timed(seconds, "packing"):
            packed = self._pack(ranks, batch)
        return seconds, ranks.bytes, packed.mini_batch(0)

    def write(self):
        """The last run's part of the rollout file. Of the others' parts, only the sizes are there."""
        size, seconds = self._workload.ranks, {}
        tables = [np.array([(group.index + rank, 100) for group in self._groups]) for rank in range(1, size)]
        said = [list(map(pickle.dumps, tables)), *[[pickle.dumps(None)] * (size - 1)] * 4]
        with tempfile.TemporaryDirectory() as folder, _timed(seconds, "file"):
            RolloutRecorder(Path(folder), None, ranks := FirstRank(size, said, []), None).write(
                "rollouts", 1, self._groups
            )
        return seconds, ranks.bytes

    def _sample(self, lag):
        size, count, limit = self._workload.ranks, len(self._prompts), self._workload.limit
        agent = Agent(env_id="default", rubric=None)
        agent.prompting = Prompting(SimpleNamespace(decode=lambda tokens: "", stop_tokens=(), harmony=None), limit)
        agent.train_prompt = lambda place, seed: Prompt(
            "default", place, "", [place] * self._prompts[place % count], {}
        )
        engine = Engine(self._own_responses * (1 + lag.ahead))
        scheduler = Scheduler(engine, Limits(limit), ReplicaGroup(None), SimpleNamespace(submit=_scored))
        mix = Mix([Entry(agent, 1)], count, 0)
        buffer = RolloutBuffer(scheduler, mix, lag, self._schedule, Sampling(), 0, range(0, count, size), None)
        buffer.begin(0, 0, 0, Backlog())
        scheduler.serve(0, buffer.count, _nothing)
        return buffer.take(0)

    def _next_batch(self, ranks, groups):
        """With the filters and the rollout batch's metrics."""
        sample = functools.partial(_sampled, ranks, groups)
        source = SimpleNamespace(is_live=True, sample=sample, take_metrics=_nothing)
        cursor = DataCursor(Continuation(None, Position(), None, None), self._schedule, None)
        recorder, profile = RolloutRecorder(Path(), None, ranks, None), SimpleNamespace(phase=contextlib.nullcontext)
        recorder.write = _nothing
        manager = RolloutManager(cursor, source, self._algorithm, 0, recorder, profile, ranks, None)
        manager.record(batch := manager.next_batch(0))
        return batch

    def _pack(self, ranks, batch):
        return PackedBatch(batch, self._algorithm, self._schedule, Batching(self._workload.packer), ranks)

    def _said_by(self, rank):
        """By the same code, with ranges in place of tokens."""
        groups, ranks = [], OtherRank(rank)
        for index in range(rank, len(self._prompts), self._workload.ranks):
            prompt, lengths = range(index, index + self._prompts[index]), self._responses[index].tolist()
            rollouts = [Rollout(prompt, range(length), policy_versions=[(0, 0)]) for length in lengths]
            groups.append(Group(index, _scored(None, None, rollouts, None).result()))
        with contextlib.suppress(_AtTheExchange):
            self._pack(ranks, self._next_batch(ranks, groups))
        return ranks.said


@contextlib.contextmanager
def _timed(seconds, phase):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    seconds[f"{phase}_s"], seconds[f"{phase}_cpu_s"] = time.perf_counter() - wall, time.process_time() - cpu


def _medians(run):
    """Of three after a warm-up."""
    runs = [run() for _ in range(4)][1:]
    return {name: statistics.median(own[name] for own in runs) for name in runs[0]}


def _with_totals(seconds):
    cpu = sum(value for name, value in seconds.items() if name.endswith("_cpu_s"))
    return seconds | {"wall_s": sum(seconds.values()) - cpu, "cpu_s": cpu}


def traffic(workload):
    """Bytes in one step. The tokens that a rank trains on have to reach it; nothing else may grow."""
    step = Step(workload)
    _, counted, batch = step.run()
    return {
        "others_tokens": int(workload.lengths()[1].sum() - workload.lengths()[1][:: workload.ranks].sum()),
        "trained_tokens": sum(len(bin.tokens) for bin in batch.bins),
        **{f"{name}_bytes": count for name, count in (counted + step.write()[1]).items()},
    }


def measure(workloads=WORKLOADS):
    torch.set_num_threads(1)  # as torchrun sets it
    figures = {}
    for workload in workloads:
        step = Step(workload)
        seconds = _medians(lambda step=step: _with_totals(step.run()[0]))
        figures[str(workload)] = seconds | step.figures
    step = Step(first := workloads[0])
    lagged = _medians(lambda: step.run(lag=1)[0])
    fewer = replace(first, rollouts=first.rollouts // 8, ranks=first.ranks // 8)
    cases = {"responses ÷ 16": replace(first, shrink_others=16), "responses ÷ 4": replace(first, shrink_others=4)}
    cases |= {"as above": first, f"{fewer.ranks} ranks": fewer}
    return {
        "workloads": figures,
        "traffic": {name: traffic(workload) for name, workload in cases.items()},
        "scheduling_at_lag_1": {"wall_s": lagged["scheduling_s"], "cpu_s": lagged["scheduling_cpu_s"]},
        "rollout_file": _medians(lambda: step.write()[0]),
    }


def main():
    figures = measure()
    print("| Workload | Cut off | Wall s | CPU s | Bins | Full (bound) | Repeated (bound) | Cost spread |")
    print("|---" * 8 + "|")
    for name, own in figures["workloads"].items():
        print(
            "| {name} | {cut_off_share:.1%} | {wall_s:.2f} | {cpu_s:.2f} | {bins_a_rank} "
            "| {fullness:.1%} ({fullness_bound:.1%}) | {repeated_share:.1%} ({repeated_share_bound:.1%}) "
            "| {cost_spread:.1%} |".format(name=name, **own)
        )
    print("\n| The others, first workload | Their tokens | Gathered MB | Sent MB | Received, bytes a trained token |")
    print("|---" * 5 + "|")
    for name, own in figures["traffic"].items():
        print(
            f"| {name} | {own['others_tokens'] / 1e6:.0f} M | {own['gathered_bytes'] / 1e6:.2f} "
            f"| {own['sent_bytes'] / 1e6:.1f} | {own['received_bytes'] / own['trained_tokens']:.1f} |"
        )
    print(
        "\nFirst workload: scheduling at lag 1 takes {wall_s:.2f} s ({cpu_s:.2f} s CPU). Not counted above: "
        "writing this rank's part of the rollout file, {file_s:.2f} s ({file_cpu_s:.2f} s CPU).".format(
            **figures["scheduling_at_lag_1"], **figures["rollout_file"]
        )
    )


if __name__ == "__main__":
    main()
