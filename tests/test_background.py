"""The scheduler whose episodes go on between its caller's waits, with a generator that a test answers for."""

import contextlib
import queue
import threading
from types import SimpleNamespace

import pytest

from megatron_rl.envs import Agent
from megatron_rl.envs.agent import Context
from megatron_rl.generation.background import BackgroundScheduler
from megatron_rl.generation.protocol import Sampling
from megatron_rl.generation.scheduler import Job, Limits
from megatron_rl.rollout import Completion
from tests.launcher import wait_until
from tests.scripted import TOKENIZER, _own_scores_only


class Remote:
    def __init__(self, has_time_limits=False):
        self.has_time_limits, self.events, self.replies = has_time_limits, [], queue.SimpleQueue()

    @contextlib.contextmanager
    def serving(self, version, exactly):
        threading.Event().wait(0.05)  # a push, during which a group that had started would ask
        self.events.append("pushed")
        yield

    def submit(self, request):
        self.events.append(request)

    def step(self):
        if isinstance(reply := self.replies.get(), Exception):
            raise reply
        return reply

    def wake(self):
        self.replies.put([])

    def answer(self):
        wait_until(lambda: len(self.events) > 1)
        self.replies.put([Completion(self.events[1].id, [1], [-0.5], "stop")])


@contextlib.contextmanager
def started(generator, scored=lambda play: None, **options):
    agent = Agent()
    agent.configure(None)
    agent.open(Context(TOKENIZER, 100, print), trains=True)
    scheduler = BackgroundScheduler(generator, Limits(100), SimpleNamespace(submit=_own_scores_only), **options)
    with contextlib.closing(scheduler):
        yield scheduler, scheduler.start(Job(0, agent, agent.prompt("hi"), 1, Sampling(), (0,)), scored)


def serve(scheduler, count):
    scheduler.serve(0, count, lambda *unused: None)


def test_a_group_starts_after_the_push_and_is_banked_while_the_caller_is_away():
    with started(generator := Remote(), (banked := []).append) as (scheduler, play):
        serve(scheduler, lambda: (0, 0))
        generator.answer()
        wait_until(lambda: banked == [play])
        assert generator.events[0] == "pushed" and scheduler.scores([play])[0].rollouts[0].response_tokens == [1]


@pytest.mark.parametrize("place", ["generator", "bank"])
def test_an_error_on_another_thread_reaches_the_caller(place):
    def deposit(play):
        raise OSError("bank")

    with started(generator := Remote(), deposit) as (scheduler, _):
        serve(scheduler, lambda: (0, 0))
        generator.answer() if place == "bank" else generator.replies.put(OSError(place))
        with pytest.raises(OSError, match=place):
            serve(scheduler, lambda: (0, 1))


@pytest.mark.parametrize("has_time_limits", [False, True])
def test_a_wait_for_a_response_is_progress_only_if_the_generator_would_end_it(has_time_limits):
    generator, beats, looks = Remote(has_time_limits), [], iter([(0, 1), (1, 1)])
    with started(generator, beat=lambda: beats.append(None)) as (scheduler, _):
        serve(scheduler, lambda: (0, 0))
        wait_until(lambda: len(generator.events) > 1)
        before = len(beats)
        serve(scheduler, lambda: next(looks))
    assert (len(beats) > before) == has_time_limits
