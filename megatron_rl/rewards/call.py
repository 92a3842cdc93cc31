"""One call of a reward function: the arguments that TRL's and verl's functions expect, and what may come back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_rl.errors import UserError
from megatron_rl.rewards.verdict import Failure, Score, checked_score

TRL_HELPERS = ("trainer_state", "log_metric", "log_extra")
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
MAX_LOGGED_NAMES, MAX_LOGGED_CHARACTERS = 64, 1000


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that says how far the run is."""

    global_step: int = 0
    """The optimizer steps that were done when the response was finished."""
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class Result(NamedTuple):
    score: Score | Failure
    logged: Mapping[str, float | str | None] = {}


@dataclass
class Call:
    path: str
    folder: str
    arguments: dict[str, object]
    count: int
    """How many responses the call is about."""
    returns_a_list: bool = True
    loggers: Sequence[str] = ()
    """Which of `log_metric` and `log_extra` the function gets."""
    _metrics: dict[str, list[float]] = field(default_factory=dict)
    _extras: dict[str, list[object]] = field(default_factory=dict)

    def start(self, function: Callable[..., object]) -> object:
        return function(**self.arguments, **{name: getattr(self, name) for name in self.loggers})

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        self._extras.setdefault(column, []).extend(values)

    def results(self, returned: object) -> list[Result]:
        scores = _plain(returned) if self.returns_a_list else [returned]
        if not isinstance(scores, list | tuple) or len(scores) != self.count:
            raise UserError(
                f"returned {scores!r:.80}; it must return a list of {self.count}, one score for each completion"
            )
        return [self._result(index, score) for index, score in enumerate(scores)]

    def _result(self, index: int, score: object) -> Result:
        logged: dict[str, object] = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        logged |= {
            name: values[index] if len(values) == self.count else values for name, values in self._extras.items()
        }
        if isinstance(score, Mapping):
            logged |= {name: value for name, value in score.items() if name != "score"}
        try:
            if len(logged) > MAX_LOGGED_NAMES:
                raise UserError(f"logged {len(logged)} names, and the limit is {MAX_LOGGED_NAMES}; log fewer")
            return Result(checked_score(score), {f"{name!s:.100}": _storable(value) for name, value in logged.items()})
        except UserError as error:
            return Result(Failure(str(error)))


def _plain(value: object) -> object:
    """NumPy's and torch's values as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def _storable(value: object) -> float | str | None:
    if (value := _plain(value)) is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return float(value) if abs(value) < 1e300 else None
    return str(value)[:MAX_LOGGED_CHARACTERS]
