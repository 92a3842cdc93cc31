"""The stored rollouts, and their tokens, that show a failure."""

import contextlib
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.diagnosis.finding import Finding
from megatron_rl.diagnosis.token_text import TokenText
from megatron_rl.errors import UserError
from megatron_rl.jsonl import JsonObject
from megatron_rl.storage.lines import records, rollout_files

_MOST_ROLLOUTS = 4096
_CHARACTERS, _CONTEXT_TOKENS, _LONGEST_LOOP = 240, 12, 200


@dataclass(frozen=True)
class Example:
    file: str
    """From the run's folder."""
    line: int
    shows: str
    text: str


@dataclass(frozen=True)
class _Line:
    """A rollout, of which any field may be absent."""

    number: int
    fields: JsonObject

    @property
    def tokens(self) -> list[int]:
        return self.fields.get("response_tokens") or []

    @property
    def reward(self) -> float | None:
        return self.fields.get("reward")

    @property
    def scores(self) -> str:
        parts = self.fields.get("rewards") or {}
        named = ", ".join(f"{name} {score:.3g}" for name, score in parts.items() if score is not None)
        whole = "no reward" if self.reward is None else f"reward {self.reward:.3g}"
        return whole + (f" ({named})" if len(parts) > 1 and named else "")

    def sampled(self) -> list[tuple[float, int]]:
        """The log-prob and the place of each token that the model sampled."""
        pairs = zip(self.fields.get("logprobs") or (), itertools.count())
        return list(itertools.compress(pairs, self.fields.get("loss_mask") or itertools.repeat(1)))

    def surprisal(self) -> float:
        return -sum(logprob for logprob, _ in sampled) / len(sampled) if (sampled := self.sampled()) else 0.0


class _File:
    """A rollout file, read a line at a time. Each method yields the examples of one kind of failure."""

    def __init__(self, folder: Path, path: Path, finding: Finding) -> None:
        self._path, self._name, self._finding = path, path.relative_to(folder).as_posix(), finding
        self._token_text = TokenText(folder)

    def _lines(self, skips: Callable[[str], bool] = lambda line: False) -> Iterator[_Line]:
        """A sample is enough, and a file may have gigabytes."""
        env_id = self._finding.where
        lines = (_Line(*each) for each in records(self._path, lambda note: None, skips))
        own = (line for line in lines if not env_id or line.fields.get("env_id", env_id) == env_id)
        return itertools.islice(own, _MOST_ROLLOUTS)

    def _top(self, key: Callable[[_Line], float | None], count: int = 2) -> list[_Line]:
        ranked = ((value, line) for line in self._lines() if (value := key(line)) is not None)
        return [line for _, line in heapq.nlargest(count, ranked, key=lambda each: each[0])]

    def _example(self, line: _Line, shows: str, text: object = None) -> Example:
        """A long text loses its middle, since the answer is at the end."""
        text = (line.fields.get("response") or None) if text is None else text  # an empty one has its stop token
        text, half = self._token_text(line.tokens) if text is None else str(text), _CHARACTERS // 2
        cut = text if len(text) <= _CHARACTERS else f"{text[:half]} … {text[-half:]}"
        return Example(self._name, line.number, shows, cut)

    def _token(self, line: _Line, place: int, shows: str) -> Example:
        before = self._token_text(line.tokens[max(0, place - _CONTEXT_TOKENS) : place])
        token = self._token_text(line.tokens[place : place + 1])
        return self._example(line, f"token {place + 1:,} {shows}", f"{before}[[{token}]]")

    def least_paid(self) -> Iterator[Example]:
        for line in self._top(lambda line: None if line.reward is None else -line.reward):
            cut_off = ", cut off" if line.fields.get("finish_reason") == "length" else ""
            yield self._example(line, f"{line.scores}{cut_off}")

    def best_paid(self) -> Iterator[Example]:
        wrong = self._top(lambda line: line.reward if line.fields.get("correct") is False else None, 1)
        yield from (self._example(line, f"wrong, yet with {line.scores}") for line in wrong if (line.reward or 0) > 0)
        best = (line for line in self._top(lambda line: line.reward) if line not in wrong)
        yield from (self._example(line, f"among the best paid, with {line.scores}") for line in best)

    def wrong(self) -> Iterator[Example]:
        for line in itertools.islice((line for line in self._lines() if line.fields.get("correct") is False), 1):
            yield self._example(line, f"a wrong held-out answer, with {line.scores}")

    def most_repeated(self) -> Iterator[Example]:
        counts, firsts = Counter[int](), dict[int, int]()
        for line in self._lines():
            counts[key := hash(tuple(line.tokens))] += 1
            firsts.setdefault(key, line.number)
        for key, count in counts.most_common(1):
            if count > 1:
                line = next(line for line in self._lines() if line.number == firsts[key])
                yield self._example(line, f"{count:,} of {counts.total():,} responses are this one")
        for line in self._top(lambda line: -line.surprisal() if line.sampled() else None, 1):
            yield self._example(line, f"its tokens had a mean probability of {math.exp(-line.surprisal()):.1%}")

    def most_random(self) -> Iterator[Example]:
        for line in self._top(lambda line: line.surprisal() if line.sampled() else None, 1):
            logprob, place = min(line.sampled())
            yield self._example(line, f"a mean log-prob of {-line.surprisal():.2f}")
            yield self._token(line, place, f"had the log-prob {logprob:.2f}")

    def largest_gradients(self) -> Iterator[Example]:
        """A token's gradient grows with its advantage, and with how unlikely it was."""

        def pull(line: _Line) -> float | None:
            unlikely = sum(1 - math.exp(min(logprob, 0)) for logprob, _ in line.sampled()) or 1
            return abs(line.fields.get("advantage") or 0) * unlikely if line.fields.get("kept", True) else None

        for line in self._top(pull, 1):
            yield self._example(line, f"advantage {line.fields.get('advantage') or 0:+.3g}, {line.scores}")
            if sampled := line.sampled():
                logprob, place = min(sampled)
                yield self._token(line, place, f"was its least likely, with the log-prob {logprob:.2f}")

    def worst_mismatch(self) -> Iterator[Example]:
        """The file has the generator's log-probs alone, and one of float32 all but names its token."""
        if self._finding.worst_token is None:
            yield from self.most_random()
            return
        trainer, generator = self._finding.worst_token
        digits = repr(generator)[:6]
        for line in self._lines(lambda text: digits not in text):
            for logprob, place in line.sampled():
                if math.isclose(logprob, generator, rel_tol=1e-7):
                    shows = f"had the log-prob {generator:.2f} in the generator, and {trainer:.2f} in the trainer"
                    yield self._token(line, place, shows)
                    return

    def longest(self) -> Iterator[Example]:
        for line in self._top(lambda line: len(line.tokens)):
            period, repeats = _loop_at_the_end(line.tokens)
            size = f"{len(line.tokens):,} tokens, {line.scores}"
            if repeats >= 3:
                yield self._example(
                    line, f"{size}; it ends in this, {repeats:,} times", self._token_text(line.tokens[-period:])
                )
            else:
                yield self._example(line, size)

    def constant_groups(self) -> Iterator[Example]:
        rewards, responses = defaultdict[str, list[float | None]](list), defaultdict[str, set[int]](set)
        for line in self._lines():
            rewards[group := str(line.fields.get("group"))].append(line.reward)
            responses[group].add(hash(tuple(line.tokens)))
        constant = [group for group, own in rewards.items() if len(own) > 1 and len(set(own)) == 1][:2]
        for group in constant:
            line = next(line for line in self._lines() if str(line.fields.get("group")) == group)
            shows = (
                f"all {len(rewards[group])} responses of its group, {len(responses[group])} distinct, got {line.scores}"
            )
            yield self._example(line, shows)

    def tool_errors(self) -> Iterator[Example]:
        def errors(line: _Line) -> Iterator[tuple[str, str]]:
            for turn in line.fields.get("turns") or ():
                if turn.get("is_error") and turn.get("role") == "assistant":
                    yield "malformed calls", str(turn.get("content"))
                elif turn.get("is_error"):
                    yield f"errors of {turn.get('name') or 'a tool'}", str(turn.get("content"))

        return self._most_common(errors)

    def failures(self) -> Iterator[Example]:
        return self._most_common(lambda line: [("failures", str(own))] if (own := line.fields.get("failure")) else [])

    def _most_common(
        self, errors: Callable[[_Line], Iterator[tuple[str, str]] | list[tuple[str, str]]]
    ) -> Iterator[Example]:
        """Errors that begin alike, but for their numbers, count as one."""
        counts, totals = Counter[tuple[str, str]](), Counter[str]()
        firsts: dict[tuple[str, str], tuple[_Line, str]] = {}
        for line in self._lines():
            for kind, text in errors(line):
                key = kind, "".join(char for char in text[:80] if not char.isdigit())
                counts[key] += 1
                totals[kind] += 1
                firsts.setdefault(key, (_Line(line.number, {}), text[: 20 * _CHARACTERS]))
        for key, count in counts.most_common(2):
            line, text = firsts[key]
            yield self._example(line, f"{count:,} of {totals[key[0]]:,} {key[0]} are like this", text)


def _loop_at_the_end(tokens: list[int]) -> tuple[int, int]:
    """The length of the piece whose repeats cover the most of the end, and their number."""
    best = 1, 0
    for period in range(1, min(_LONGEST_LOOP, len(tokens) // 3) + 1):
        pairs = zip(reversed(tokens), reversed(tokens[:-period]), strict=False)
        repeats = 1 + sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)) // period
        if repeats >= 3 and period * repeats > best[0] * best[1]:
            best = period, repeats
    return best


_SHOWN_BY = {
    "reward_collapse": [("rollouts", _File.least_paid)],
    "entropy_collapse": [("rollouts", _File.most_repeated)],
    "entropy_blow_up": [("rollouts", _File.most_random)],
    "gradient_spike": [("rollouts", _File.largest_gradients)],
    "growing_mismatch": [("rollouts", _File.worst_mismatch)],
    "runaway_length": [("rollouts", _File.longest)],
    "reward_hacking": [("rollouts", _File.best_paid), ("eval", _File.wrong)],
    "held_out_decline": [("eval", _File.wrong)],
    "dead_groups": [("rollouts", _File.constant_groups)],
    "failing_tools": [("rollouts", _File.tool_errors)],
    "unscored_responses": [("rollouts", _File.failures)],
}


def examples(folder: Path, finding: Finding) -> list[Example]:
    """From the file of the step that shows it best. If that is pruned, from the next one in which it lasts."""
    found: list[Example] = []
    for kind, shown_by in _SHOWN_BY.get(finding.kind, ()):
        files, step = rollout_files(folder / kind), finding.shown_at
        at = step if kind == "eval" else finding.rollout_batch
        is_of_one_step = finding.kind == "gradient_spike" or finding.worst_token is not None
        later = [own for own in files if own == at or (own > at and finding.lasts_at(own) and not is_of_one_step)]
        # The finding stands without its examples, so a file that is damaged or just now pruned gives what it can.
        with contextlib.suppress(UserError, TypeError, ValueError, AttributeError, OverflowError):
            found += shown_by(_File(folder, files[min(later)], finding)) if later else ()
    return list({(each.shows, each.text): each for each in reversed(found)}.values())[::-1]
