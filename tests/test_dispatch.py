"""How groups reach the engines on generator ranks and how answers come back, without any model."""

import contextlib
import dataclasses
import functools
import itertools
import queue
import random
import socket
from collections import Counter
from multiprocessing.connection import Client
from types import SimpleNamespace

import pytest

from benchmarks.simulated_cluster import Rows, Setup, simulate
from benchmarks.simulated_parts import Assumptions
from megatron_rl.envs.mix import Entry, Mix
from megatron_rl.generation.protocol import Request, Route, Sampling
from megatron_rl.generation.ranks import channel
from megatron_rl.generation.ranks.dispatch import Dispatcher, Reach
from megatron_rl.generation.ranks.messages import Joined, Lost, News, Update, Work
from megatron_rl.generation.ranks.server import Clients
from megatron_rl.generation.scheduler import Play
from megatron_rl.rollout import Completion, Group, Rollout
from megatron_rl.rollouts.buffer import Lag, RolloutBuffer
from megatron_rl.rollouts.data_cursor import Schedule
from megatron_rl.rollouts.lengths import ExpectedLengths
from megatron_rl.storage.state import Backlog

seeded = pytest.mark.parametrize("seed", range(5))
PATIENCE = 60  # seconds, so that a lost message fails its test and does not hang it
IDS = itertools.count()


def request(route=None, id=None, tokens=(1,)):
    return Request(next(IDS) if id is None else id, list(tokens), 8, Sampling(), 0, route=route or Route())


def add_group(dispatcher, size, priority=0):
    route = Route(priority)
    for each in (group := [request(route) for _ in range(size)]):
        dispatcher.add(each)
    return group


def test_each_engine_has_exactly_one_owner_which_reaches_it():
    rng = random.Random(0)
    large = [(rng.randint(1, 512), rng.randint(1, 512)) for _ in range(40)]
    for clients, engines in [*itertools.product(range(1, 25), repeat=2), *large]:
        reaches = [Reach.of(client, clients, engines) for client in range(clients + 3)]
        assert sorted(engine for reach in reaches for engine in reach.owned) == list(range(engines))
        assert not any(reach.owned for reach in reaches[clients:])
        for reach in reaches:
            assert set(reach.owned) <= set(reach.engines) <= set(range(engines))
            assert len(set(reach.engines)) == len(reach.engines) > 0


@pytest.mark.parametrize(("clients", "engines"), [(16, 16), (24, 104), (104, 24)])
def test_no_rank_has_more_peers_in_a_larger_cluster(clients, engines):
    def most_peers(times):
        reaches = [Reach.of(client, clients * times, engines * times).engines for client in range(clients * times)]
        return max(map(len, reaches)), max(Counter(itertools.chain(*reaches)).values())

    assert most_peers(2) == most_peers(16)


@seeded
def test_new_groups_wait_for_room_and_leave_by_priority_and_then_by_arrival(seed):
    rng, dispatcher = random.Random(seed), Dispatcher((3, 5, 9), slots=4)
    for engine in (3, 5, 9):
        dispatcher.hear(engine, News([], 4, 0))
    held, received = [], Counter()
    for _ in range(40):
        held += [add_group(dispatcher, rng.randint(1, 6), rng.randrange(4)) for _ in range(rng.randint(1, 2))]
        engine = rng.choice((3, 5, 9))
        dispatcher.hear(engine, News([], rng.randint(4, 9), received[engine]))
        assert not dispatcher.release()

        dispatcher.hear(engine, News([], 3, received[engine]))
        held.remove(first := min(held, key=lambda group: group[0].route.priority))
        assert dispatcher.release() == {engine: first}
        received[engine] += len(first)


@seeded
def test_a_new_group_goes_to_the_engine_with_the_least_load(seed):
    loads, dispatcher = random.Random(seed).sample(range(30), 6), Dispatcher(tuple(range(6)), slots=32)
    for engine, load in enumerate(loads):
        dispatcher.hear(engine, News([], load, 0))
    group = add_group(dispatcher, 4)
    assert dispatcher.release() == {loads.index(min(loads)): group}


@seeded
def test_later_turns_go_to_their_groups_engine_even_if_it_is_full(seed):
    rng, dispatcher = random.Random(seed), Dispatcher(tuple(range(4)), slots=4)
    groups = [add_group(dispatcher, 2) for _ in range(9)]
    homes = {each.route: engine for engine, requests in dispatcher.release().items() for each in requests}
    assert list(Counter(homes.values()).values()) == [2] * 4 and groups[-1][0].route not in homes
    for route in rng.choices(list(homes), k=30):
        dispatcher.add(turn := request(route))
        assert dispatcher.release() == {homes[route]: [turn]}


def test_a_request_that_comes_while_its_group_is_held_leaves_with_it():
    dispatcher = Dispatcher((0,), slots=1)
    dispatcher.hear(0, News([], 1, 0))
    group = add_group(dispatcher, 2)
    assert not dispatcher.release()
    dispatcher.add(late := request(group[0].route))
    dispatcher.hear(0, News([], 0, 0))
    assert dispatcher.release() == {0: [*group, late]}


@seeded
def test_requests_on_their_way_count_as_load(seed):
    rng, slots, outcomes = random.Random(seed), 8, set()
    for _ in range(50):
        dispatcher = Dispatcher((0,), slots)
        sent = add_group(dispatcher, rng.randint(1, 12))
        assert dispatcher.release() == {0: sent}
        load, on_their_way = rng.randint(0, slots), rng.randint(0, len(sent))
        dispatcher.hear(0, News([], load, len(sent) - on_their_way))
        add_group(dispatcher, 1)
        outcomes.add(has_room := load + on_their_way < slots)
        assert bool(dispatcher.release()) == has_room
    assert outcomes == {True, False}


def test_a_neighbours_engine_gets_one_group_for_each_word_of_room_and_only_at_once():
    dispatcher = Dispatcher((0, 1), slots=4, owned=(0,))
    dispatcher.hear(1, News([], 0, 0))
    assert not dispatcher.release()
    own, spilled, _ = add_group(dispatcher, 4), add_group(dispatcher, 1), add_group(dispatcher, 1)
    assert dispatcher.release() == {0: own}
    dispatcher.hear(1, News([], 3, 0))
    assert not dispatcher.release()
    dispatcher.hear(1, News([], 0, 0))
    assert dispatcher.release() == {1: spilled}


class Inbox(list):
    __hash__, __eq__, send = object.__hash__, object.__eq__, list.append


@seeded
def test_each_completion_returns_to_its_asker_under_its_own_id(seed):
    """All clients use the same ids. A completion's tokens repeat its prompt, which names the client and the id."""
    rng, clients, peers = random.Random(seed), Clients(slots=4), [Inbox() for _ in range(3)]
    for peer in peers:
        clients.join(peer)
    asked, running = Counter(), []

    def finish(count):
        rng.shuffle(running)
        done = [running.pop() for _ in range(count)]
        clients.tell([Completion(each.id, each.prompt_tokens, [], "stop") for each in done])

    for _ in range(30):
        for client in rng.choices(range(3), k=3):
            running.append(clients.accept(peers[client], request(id=asked[client], tokens=(client, asked[client]))))
            asked[client] += 1
        assert len({each.id for each in running}) == len(running)
        finish(rng.randint(1, 3))
    finish(len(running))
    for client, peer in enumerate(peers):
        answers = sorted((each.id, each.tokens) for news in peer for each in news.completions)
        assert answers == [(id, [client, id]) for id in range(asked[client])]
        assert (peer[-1].load, peer[-1].received) == (0, asked[client])


def test_other_clients_hear_of_a_completion_only_if_it_leaves_room():
    clients, asker, other, gone = Clients(slots=2), Inbox(), Inbox(), Inbox()
    for peer in (asker, other, gone):
        clients.join(peer)
    clients.leave(gone)
    for own in [clients.accept(asker, request()) for _ in range(3)][:2]:
        clients.tell([Completion(own.id, [1], [], "stop")])
    assert [news.load for news in asker] == [2, 1]
    assert (list(other), list(gone)) == ([News([], 1, 0)], [])


def two_batches(seed, lengths):
    """(The jobs in their order of starting, each taken group's place and row)."""
    started = []

    def start(job, *unused):
        started.append(job)
        return Play(job, True, Group(job.index, [Rollout(job.prompt.tokens, [1], row=job.prompt.row)]))

    scheduler = SimpleNamespace(start=start, scores=lambda plays: [play.group for play in plays])
    mix, schedule = Mix([Entry(Rows(64, 2, 16), 1)], 24, seed), Schedule(24, 1, 24, 1, 2)
    buffer = RolloutBuffer(scheduler, mix, Lag(1), schedule, Sampling(), seed, range(1, 24, 2), None, lengths=lengths)
    taken = []
    for number in range(2):
        buffer.begin(number, 0, number, Backlog())
        taken += [(group.index, group.rollouts[0].row) for group in buffer.take(0)]
    return started, taken


@seeded
def test_the_longest_start_first_and_the_same_prompts_keep_their_places(seed):
    tokens, lengths = random.Random(seed).sample(range(1, 9999), 64), ExpectedLengths()
    for row, count in enumerate(tokens):
        lengths.note("rows", row, count)
    (in_order, expected), (started, taken) = two_batches(seed, None), two_batches(seed, lengths)
    assert taken == expected == [(job.index, job.prompt.row) for job in in_order] and len(taken) == 24
    by_length = sorted(in_order, key=lambda job: (job.route.priority, -tokens[job.prompt.row]))
    assert [(job.seed, job.prompt) for job in started] == [(job.seed, job.prompt) for job in by_length]
    assert by_length != in_order


class End:
    def __init__(self):
        self._delivered = queue.SimpleQueue()
        self.next = functools.partial(self._delivered.get, timeout=PATIENCE)

    def deliver(self, peer, message):
        self._delivered.put((peer, message))


@pytest.fixture
def listening():
    server = End()
    return server, channel.listen("127.0.0.1", server.deliver)


def test_a_channel_carries_messages_both_ways_in_order(listening):
    """Each side sends more than a socket's buffer holds, before the test takes any."""
    (server, address), client = listening, End()
    there = channel.connect(address, client.deliver)
    there.send(Joined())
    back, first = server.next()
    works = [Work([request(tokens=range(100_000))]) for _ in range(10)]
    news = [News([Completion(id, [id] * 100_000, [-0.5], "stop")], id, id) for id in range(10)]
    for work, answer in zip(works, news, strict=True):
        there.send(work)
        back.send(answer)
    assert first == Joined()
    assert [server.next() for _ in works] == [(back, work) for work in works]
    assert [client.next() for _ in news] == [(there, answer) for answer in news]


def test_a_wrong_key_or_a_silent_caller_keeps_nobody_else_out(listening):
    server, address = listening
    with socket.create_connection((address.host, address.port)):
        with pytest.raises(ConnectionRefusedError, match="key"):
            channel.connect(dataclasses.replace(address, key=b"wrong"), End().deliver)
        channel.connect(address, End().deliver).send(Update(7))
        assert server.next()[1] == Update(7)


def test_an_end_that_goes_is_delivered_as_lost_after_its_last_message(listening):
    server, address = listening
    with contextlib.closing(Client((address.host, address.port), authkey=address.key)) as connection:
        connection.send(Update(1))
    (peer, last), lost = server.next(), server.next()
    assert (last, lost) == (Update(1), (peer, Lost()))


SMALL = Assumptions(
    replica_ranks=1,
    slots=4,
    step_seconds=0.006,
    request_seconds=0.00072,
    push_seconds=3.5,
    prompts_a_replica=10,
    group_size=2,
)
"""The benchmark's rate a GPU, split and proportions of time, with many peers and few episodes."""


@functools.cache
def simulated(ranks, lag, **choices):
    return simulate(Setup(ranks, lag, assumed=SMALL, least_steps=5, **choices))


def test_simulated_generators_stay_busy_and_no_ranks_traffic_grows():
    """Both sizes are beyond those at which a client reaches every engine. The most of more ranks is a little more."""
    small, large = (simulated(ranks, Lag(4, consumption="G")) for ranks in (64, 128))
    for figures in (small, large):
        assert figures.busy > 0.9 and figures.occupancy > 0.85
    assert large.messages < 1.15 * small.messages and large.bytes < 1.15 * small.bytes


def test_simulated_dispatch_on_demand_beats_a_fixed_assignment():
    assert simulated(64, Lag(2)).step_seconds < 0.9 * simulated(64, Lag(2), on_demand=False).step_seconds


def test_without_a_lag_simulated_generators_wait_for_training():
    assert simulated(16, Lag(0)).busy < 0.7 < simulated(16, Lag(2)).busy


@pytest.mark.parametrize("lag", [Lag(0), Lag(2), Lag(1, consumption="G")], ids=["0", "2", "1 as they finish"])
def test_simulated_staleness_stays_within_the_bound(lag):
    assert lag.ahead <= simulated(16, lag).staleness <= lag.staleness(1)


def test_a_simulation_repeats_exactly():
    assert simulated.__wrapped__(16, Lag(2)) == simulated(16, Lag(2))
