"""`--rl-generator-ranks` on up to 512 ranks, simulated on a virtual clock. The same run gives the same figures.

Each training replica has the real `RolloutBuffer`, `Scheduler`, `RankGenerator` and `Dispatcher`, and each engine the
real `Clients`. So the product decides what starts when, where it runs, who hears of it, and what a step trains on.

The rest is modelled, with the figures in `simulated_parts.Assumptions`, which are printed:
- A decode step takes a fixed time, and more for each running request. Prefill is free, and nothing is evicted.
- A push stops both sides for a fixed time at every size, and the engines keep their caches.
- Training takes a time in proportion to the batch's tokens, which are spread evenly over the training ranks.
- Episodes have one turn, rewards take no time, and a rollout batch is one step.
- The run is past its first epoch, so every row has a last length.
- Ranks are split so that the two sides' rates balance.

Traffic is that of the channels, sent and received, without the request for metrics and its answer. The weights and the
training ranks' collectives are not in it; `many_ranks.py` counts the latter.
"""

import argparse
import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from benchmarks.simulated_parts import GRAIN, TOKEN, Assumptions, Clock, Engine, Lengths, Network
from megatron_rl.envs.agent import Agent
from megatron_rl.envs.mix import Entry, Mix
from megatron_rl.envs.prompting import Prompting
from megatron_rl.generation.protocol import Sampling
from megatron_rl.generation.ranks.client import RankGenerator
from megatron_rl.generation.ranks.dispatch import Reach
from megatron_rl.generation.scheduler import Gates, Job, Limits, Play, Scheduler
from megatron_rl.rollout import Group, Prompt, Rollout
from megatron_rl.rollouts.buffer import Lag, RolloutBuffer
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.rollouts.lengths import ExpectedLengths
from megatron_rl.storage.state import Backlog

_POLL_SECONDS = 0.5  # at which the simulated training ranks look for finished groups
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Setup:
    ranks: int = 512
    lag: Lag = field(default_factory=lambda: Lag(2))
    on_demand: bool = True
    """If not, every engine gets an equal number of groups, whatever its load."""
    longest_first: bool = True
    assumed: Assumptions = field(default_factory=Assumptions)
    least_steps: int = 6
    """That are measured. With a lag, step times repeat after `lag + 1` steps, so it is raised to a multiple."""
    seed: int = 0

    @property
    def training_ranks(self) -> int:
        return round(self.ranks * self.assumed.training_share)

    @property
    def clients(self) -> int:
        return self.training_ranks // self.assumed.replica_ranks

    @property
    def engines(self) -> int:
        return (self.ranks - self.training_ranks) // self.assumed.replica_ranks

    @property
    def prompts(self) -> int:
        return self.clients * self.assumed.prompts_a_replica


@dataclass(frozen=True)
class Figures:
    busy: float
    """The engines' share of time in steps. A push is idle time."""
    occupancy: float
    """The share of their slots' time in which a request ran."""
    queued: float
    """The mean number of requests that wait at an engine for a slot."""
    trainers_idle: float
    step_seconds: float
    staleness: int
    """The most steps between a token's sampling and its training."""
    messages: float
    """A step, of the rank that has the most. So are `bytes`."""
    bytes: float


class Rows(Agent):
    """A dataset that is shuffled for each epoch. A prompt's first token is its row."""

    def __init__(self, rows: int, prompt_tokens: int, max_length: int) -> None:
        super().__init__(env_id="rows", rubric=None)
        tokenizer: Any = SimpleNamespace(decode=_no_text, read=_no_text, stop_tokens=(), harmony=None)
        self.prompting, self._rows, self._rest = Prompting(tokenizer, max_length), rows, [TOKEN] * (prompt_tokens - 1)
        self._order = functools.cache(lambda seed, epoch: np.random.default_rng((seed, epoch)).permutation(rows))

    def train_prompt(self, position: int, seed: int) -> Prompt:
        row = int(self._order(seed, position // self._rows)[position % self._rows])
        return Prompt(self.env_id, row, "", [row, *self._rest], {})


class PolledScheduler(Scheduler):
    """Does in turn what `BackgroundScheduler`'s threads do, since those cannot follow a virtual clock."""

    def __init__(self, generator: RankGenerator, limits: Limits, place: Callable[[Job], int] | None = None) -> None:
        """`place` chooses a group's engine, in place of the dispatcher."""
        alone, scorer = SimpleNamespace(leads=True), SimpleNamespace(submit=_scored)
        super().__init__(generator, limits, cast(Any, alone), cast(Any, scorer))
        self.generator, self._place = generator, place

    def start(self, job: Job, scored: Callable[[Play], None] = lambda play: None, gates: Gates | None = None) -> Play:
        if self._place is not None:
            job.route.engine = self._place(job)
        return super().start(job, scored, gates)

    def send(self) -> None:
        """Let the episodes run, and hand their requests to the generator."""
        for request in self._new_requests(wait=False):
            self.generator.submit(request)

    def poll(self) -> None:
        while completions := self.generator.step(0):
            self._answer(completions)
            self.send()
        self._take_scored()

    def close(self) -> None:
        super().close()
        self._loop.close()


class Cluster:
    def __init__(self, setup: Setup) -> None:
        self._setup, assumed = setup, setup.assumed
        rows, limits = setup.prompts * assumed.batches_an_epoch, Limits(assumed.prompt_tokens + assumed.most_tokens)
        self.clock, lengths = Clock(), Lengths(assumed, rows, setup.seed)
        self.network = Network(self.clock, assumed)
        self.engines = [Engine(self.clock, assumed, lengths) for _ in range(setup.engines)]
        self._expected = ExpectedLengths()  # one for all, as every replica notes every replica's groups
        for row, seeds in enumerate(np.random.default_rng(setup.seed).integers(2**63, size=(rows, assumed.group_size))):
            self._expected.note("rows", row, round(max(lengths.of(row, seed) for seed in seeds.tolist()) / GRAIN))
        mix = Mix([Entry(Rows(rows, assumed.prompt_tokens, limits.max_length), 1)], setup.prompts, setup.seed)
        schedule = Schedule(setup.prompts, assumed.group_size, setup.prompts * assumed.group_size, 1, 10**6)
        self._replicas: list[tuple[PolledScheduler, RolloutBuffer]] = []
        for client in range(setup.clients):
            connect = functools.partial(self.network.connect, client, self.engines)
            generator = RankGenerator(Reach.of(client, setup.clients, setup.engines), assumed.slots, connect, dict)
            scheduler = PolledScheduler(generator, limits, None if setup.on_demand else self._fixed_engine)
            places = range(client, setup.prompts, setup.clients)
            buffer = RolloutBuffer(scheduler, mix, setup.lag, schedule, Sampling(), setup.seed, places, None)
            buffer.lengths = self._expected if setup.longest_first else None
            self._replicas.append((scheduler, buffer))

    def step(self, number: int) -> tuple[float, int]:
        """Push, wait for the batch and train, as `LiveSource.sample` does. Gives (training's seconds, staleness)."""
        setup, assumed = self._setup, self._setup.assumed
        for scheduler, buffer in self._replicas:
            buffer.begin(number, 0, number, Backlog())
            with scheduler.generator.serving(number):
                scheduler.send()  # the requests leave at the first poll, which is after the push
        self.clock.wait(assumed.push_seconds)
        rollouts = [rollout for group in self._wait_for_groups() for rollout in group.rollouts]
        tokens = GRAIN * sum(rollout.loss_tokens for rollout in rollouts) + setup.prompts * assumed.prompt_tokens
        self.clock.wait(seconds := tokens / (assumed.trained_tokens_per_s * setup.training_ranks))
        return seconds, number - min(version for rollout in rollouts for _, version in rollout.policy_versions)

    def engine_seconds(self) -> np.ndarray:
        """So far, of the mean engine: in steps, of running requests, and of waiting ones."""
        for engine in self.engines:
            engine.catch_up()
        return np.mean([(each.busy_seconds, each.slot_seconds, each.waiting_seconds) for each in self.engines], axis=0)

    def close(self) -> None:
        for scheduler, _ in self._replicas:
            scheduler.close()

    def _wait_for_groups(self) -> list[Group]:
        waiting, groups = list(self._replicas), list[Group]()
        while True:
            for scheduler, buffer in list(waiting):
                scheduler.poll()
                played, wanted = buffer.count()
                if played >= wanted:
                    groups += buffer.take(0)
                    waiting.remove((scheduler, buffer))
                    for each in buffer.taken():
                        self._expected.note(each.prompt_id[0], each.row, each.longest)
            if not waiting:
                return groups
            self.clock.wait(_POLL_SECONDS)

    def _fixed_engine(self, job: Job) -> int:
        """Evenly around the ring. The shift moves the remainder to other engines in each batch."""
        setup, shift = self._setup, job.route.priority * _GOLDEN_RATIO % 1
        turn, client = divmod(job.index, setup.clients)
        return int((client * setup.assumed.prompts_a_replica + turn + shift) * setup.engines / setup.prompts)


def _no_text(tokens: Sequence[int]) -> str:
    return ""


def _scored(rubric: object, prompt: Prompt, rollouts: list[Rollout], outcomes: list[object]) -> Future[list[Rollout]]:
    assert not any(outcomes), outcomes  # a failed episode would pass for a short one
    done: Future[list[Rollout]] = Future()
    done.set_result(rollouts)
    return done


def simulate(setup: Setup) -> Figures:
    """The batches that start together at the beginning, and one more, are left out."""
    cluster, period = Cluster(setup), setup.lag.ahead + 1
    first, count = period + 1, math.ceil(setup.least_steps / period) * period
    for number in range(first):
        cluster.step(number)
    started, before, network = cluster.clock.now, cluster.engine_seconds(), cluster.network
    network.messages.clear()
    network.bytes.clear()
    training, staleness = zip(*map(cluster.step, range(first, first + count)), strict=True)
    seconds = cluster.clock.now - started
    busy, running, queued = ((cluster.engine_seconds() - before) / seconds).tolist()
    cluster.close()
    return Figures(
        busy=busy,
        occupancy=running / setup.assumed.slots,
        queued=queued,
        trainers_idle=1 - sum(training) / seconds,
        step_seconds=seconds / count,
        staleness=max(staleness),
        messages=max(network.messages.values()) / count,
        bytes=max(network.bytes.values()) / count,
    )


def _choices(base: Setup) -> dict[str, Setup]:
    return {
        **{f"lag {lag}": replace(base, lag=Lag(lag)) for lag in (0, 1, 4)},
        **{f"lag {lag}, as they finish": replace(base, lag=Lag(lag, consumption="G")) for lag in (1, 2, 4)},
        "lag 2, fixed assignment": replace(base, on_demand=False),
        "lag 2, data order": replace(base, longest_first=False),
        "lag 0, fixed assignment": replace(base, lag=Lag(0), on_demand=False),
        "lag 0, data order": replace(base, lag=Lag(0), longest_first=False),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 128, 256, 512], help="multiples of 64")
    parser.add_argument("--choices", action="store_true", help="also vary the lag and the dispatch, at the last size")
    args, assumed = parser.parse_args(), Assumptions()
    if any(ranks <= 0 or ranks % 64 for ranks in args.ranks):
        parser.error("--ranks must be positive multiples of 64")
    gc.set_threshold(200_000)  # or collecting takes half of the time
    print("Assumed:", ", ".join(f"{name} {value:g}" for name, value in dataclasses.asdict(assumed).items()))
    print(
        f"A GPU generates {assumed.generated_tokens_per_s:.0f} tokens a second with full slots, and trains on "
        f"{assumed.trained_tokens_per_s:.0f}. To balance these, {assumed.training_share:.2%} of the ranks train.\n"
        "Unless a row says otherwise, groups are taken in order, dispatched on demand and started longest first.\n"
        "Messages and MB are those of the busiest rank in a step. Queued requests wait at an engine for a slot.\n\n"
        "| Ranks (training) | Rollouts | Setting | Busy | Slots full | Queued | Trainers idle | Step s | Staleness "
        "| Messages | MB |\n" + "|---" * 11 + "|"
    )
    rows = [("lag 2", Setup(ranks)) for ranks in args.ranks]
    for name, setup in rows + (list(_choices(rows[-1][1]).items()) if args.choices else []):
        own = simulate(setup)
        print(
            f"| {setup.ranks} ({setup.training_ranks}) | {setup.prompts * assumed.group_size} | {name} "
            f"| {own.busy:.1%} | {own.occupancy:.1%} | {own.queued:.0f} | {own.trainers_idle:.1%} "
            f"| {own.step_seconds:.0f} | {own.staleness} | {own.messages:.0f} | {own.bytes / 1e6:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
