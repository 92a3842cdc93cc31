"""reasoning-gym's tasks and their scorers, as far as those are safe to give a model's text."""

import contextlib
import dataclasses
import functools
import io
import json
import math
import re
import signal
import warnings
from collections.abc import Iterator
from importlib import metadata as installed
from typing import Any

from megatron_rl.errors import UserError, located, suggestion
from megatron_rl.keys import checked, parameter_kinds
from megatron_rl.rewards import answers

VERSION = "0.1.25"
"""The release whose scorers were read. Any other is refused, and so is any task that is not listed here."""
TASKS = """
    ab acre advanced_geometry aiw arc_1d arc_agi base_conversion basic_arithmetic bf binary_alternation
    bitwise_arithmetic boxnet caesar_cipher calendar_arithmetic chain_sum circuit_logic coin_flip color_cube_rotation
    complex_arithmetic count_bits count_primes course_schedule cryptarithm decimal_arithmetic decimal_chain_sum dice
    emoji_mystery family_relationships figlet_font fraction_simplification futoshiki game_of_life gcd graph_color
    group_anagrams gsm_symbolic isomorphic_strings jugs kakurasu knight_swap knights_knaves largest_island lcm
    leg_counting letter_counting letter_jumble list_functions mahjong_puzzle manipulate_matrix maze mini_sudoku
    modulo_grid needle_haystack number_filtering number_format number_sequence number_sorting palindrome_generation
    palindrome_partitioning path_star polynomial_equations pool_matrix power_function prime_factorization products
    propositional_logic quantum_lock ransom_note rearc rectangle_count rotate_matrix rotten_oranges rubiks_cube
    rush_hour self_reference sentence_reordering shortest_path simple_equations simple_geometry sokoban spell_backward
    string_manipulation string_splitting string_synthesis sudoku survo syllogism time_intervals tower_of_hanoi tsumego
    word_ladder word_sequence_reversal word_sorting zebra_puzzles
""".split()  # noqa: SIM905
REFUSED = {
    **dict.fromkeys(
        ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
        "its scorer passes the model's answer to eval",
    ),
    **dict.fromkeys(
        ("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
        "its scorer passes the model's answer to sympy's parse_expr, which calls eval",
    ),
    "codeio": "it makes its prompts by running stored programs outside any sandbox",
    "composite": "it could hold any other task",
    "game_of_life_halting": "its scorer takes any answer for right",
}
SEEDS = 2**31
"""How many items a task has. Some seed NumPy with an item's number, and that takes 32 bits."""
_BUILT_WHOLE = ("acre", "gsm_symbolic", "list_functions")  # their constructors do work for every item
_COMPARING_TUPLES = ("arc_agi", "rearc")
_LONGEST_ANSWER, _SECONDS_FOR_AN_ANSWER = 20_000, 2.0
_NAN = re.compile(r"(?<![a-z])nanj?(?![a-z])", re.IGNORECASE)


class Task:
    def __init__(self, name: str, options: dict[str, object]) -> None:
        if name in REFUSED:
            raise UserError(f"the task {name} is refused, as {REFUSED[name]}; choose another")
        if name not in TASKS:
            raise UserError(f"unknown task {name!r}; {suggestion(name, TASKS)}")
        self.name = name
        self._kind, config = _registry()[name]
        with located(f"task {name}"):
            if own := options.keys() & {"seed", "size"}:
                raise UserError(f"remove {min(own)}: prompts are endless, and follow --seed")
            options = checked(options, parameter_kinds(config))
            try:
                self._config = config(**options, seed=0, size=1)
                self._dataset = self._kind(config=self._config)
            except Exception as error:  # mostly its asserts
                raise UserError(f"reasoning-gym refuses its options ({error}); correct them") from None

    def item(self, number: int) -> dict[str, Any]:
        """Its `question`, `answer` and `metadata`."""
        with contextlib.redirect_stdout(io.StringIO()):  # some tasks print as they work
            if self.name in _BUILT_WHOLE:
                return self._kind(config=dataclasses.replace(self._config, seed=number))[0]
            self._dataset.size = SEEDS  # word_ladder refuses to be built so large, and shrinks when a draw fails
            return self._dataset[number]

    def score(self, given: str, answer: str | None, metadata: dict[str, Any]) -> float:
        """From 0 to 1. An answer on which the scorer fails or hangs is wrong, or a model could go unscored at will."""
        # To some scorers, NaN is within any distance of the right number.
        if not given or len(given) > _LONGEST_ANSWER or (_NAN.search(given) and not _NAN.search(answer or "")):
            return 0.0
        if self.name in _COMPARING_TUPLES:  # JSON has made lists of them
            metadata = metadata | {"output": tuple(map(tuple, metadata["output"]))}
        try:
            with _time_limit(_SECONDS_FOR_AN_ANSWER), warnings.catch_warnings(action="ignore"):
                value = float(self._dataset.score_answer(given, {"answer": answer, "metadata": metadata}))
        except Exception:
            return 0.0
        return min(max(value, 0.0), 1.0) if math.isfinite(value) else 0.0


def score(
    final_turns: list[str],
    finish_reasons: list[str],
    data_source: list[str],
    answer: list[str | None],
    metadata: list[dict[str, Any]],
    tasks: dict[str, dict[str, object]],
) -> list[dict[str, float]]:
    """The task's own score for the text in the last answer tags. Only 1 is correct; that is logged for each task."""
    results = []
    for text, reason, name, gold, facts in zip(final_turns, finish_reasons, data_source, answer, metadata, strict=True):
        if name not in tasks or not isinstance(facts, dict) or not isinstance(gold, str | None):
            raise UserError(f"needs a data_source among {', '.join(tasks)}, and the item's own answer and metadata")
        task, tagged = _task(name, json.dumps(tasks[name])), answers.last_tagged(answers.conclusion(text))
        value = task.score(tagged.answer, gold, facts) if tagged and reason == "stop" else 0.0
        results.append({"score": value, "acc": float(value == 1), name: float(value == 1)})
    return results


@functools.cache
def _task(name: str, options: str) -> Task:
    return Task(name, json.loads(options))


def _registry() -> dict[str, tuple[Any, Any]]:
    """Each task's class, and that of its options."""
    remedy = f"run: pip install reasoning-gym=={VERSION}"
    try:
        if (version := installed.version("reasoning-gym")) != VERSION:
            raise UserError(f"reasoning-gym is {version}, whose scorers may run the model's text; {remedy}")
        with warnings.catch_warnings(action="ignore"):
            from reasoning_gym.factory import DATASETS
    except ImportError as error:
        raise UserError(f"reasoning-gym cannot be imported ({error}); {remedy}") from None
    return DATASETS


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Of CPU time, which a busy machine does not use up. A reward worker calls rewards on its main thread."""

    def stop(*_: object) -> None:
        raise TimeoutError

    former = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.1)  # again and again, since scorers catch everything
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, former)
