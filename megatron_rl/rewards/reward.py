"""One entry of an environment's `rewards`: which function it is, and how it is called."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron_rl.errors import UserError, located, suggestion
from megatron_rl.keys import checked, parameter_kinds
from megatron_rl.loading import is_import_path, load_object
from megatron_rl.rewards.answers import count_words
from megatron_rl.rewards.builtin import SHAPING, VERIFIERS
from megatron_rl.rewards.call import TRL_HELPERS, VERL_ARGUMENTS
from megatron_rl.rewards.classifier import Classifier
from megatron_rl.rewards.code_tests import read_tests
from megatron_rl.rewards.judge import Judge
from megatron_rl.rewards.verdict import Verdict

RESERVED_ARGUMENTS = ("prompts", "completions", "completion_ids", "finish_reasons", "final_turns", "gold_answers")
_KEYS = {
    "function": str,
    "name": str,
    "weight": float,
    "timeout": float,
    "verifier": bool,
    "correct_above": float,
    "judge": dict,
}
_VERL_FORMS = {"solution_str": VERL_ARGUMENTS, "solution_strs": tuple(f"{name}s" for name in VERL_ARGUMENTS)}
"""By the parameter that tells them apart: the arguments for one response, and for several."""
_VERLS_THRESHOLD = 0.5  # its functions commonly give 0.1 for a wrong answer in the right form
_BUILTIN = VERIFIERS | SHAPING
_SECONDS_FOR_A_RESPONSE, _SECONDS_FOR_A_GROUP = 10.0, 60.0
_SECONDS_FOR_A_SANDBOX = 900.0  # beside the program's own time: starts, queues and retries
_LONGEST_GOLD = 500
_NOT_A_USERS = ("/lib/python", str(Path(__file__).parent.parent))


@dataclass(frozen=True)
class Reward:
    """A function with TRL's signature, `f(prompts, completions, completion_ids, **columns)`, or with verl's."""

    name: str
    path: str
    """Its import path, by which a worker finds it."""
    folder: Path
    signature: inspect.Signature
    weight: float = 1.0
    timeout: float = _SECONDS_FOR_A_GROUP
    role: Literal["verifier", "plain", "shaping"] = "plain"
    """A verifier decides `correct`, a shaping reward never does, and a plain one does where there is no verifier."""
    options: dict[str, object] = field(default_factory=dict)
    judge: Judge | None = None
    """The judge to ask about the answers that the function does not accept."""
    correct_above: float = 0.0
    is_async: bool = False
    helpers: tuple[str, ...] = ()
    """Which of TRL's further arguments the function gets."""
    may_give_verdicts: bool = False
    classifier: Classifier | None = None
    """The learned model that gives the scores, in place of the function."""

    @classmethod
    def of(cls, entry: str | dict[str, object], folder: Path) -> "Reward":
        entry = {"function": entry} if isinstance(entry, str) else entry
        name = entry.get("function", next((key for key in ("classifier", "judge") if key in entry), None))
        if not isinstance(name, str):
            raise UserError("a reward's mapping needs a function, as in {function: math, weight: 2}")
        if "/" in name and ":" not in name and not name.endswith(".py"):  # as TRL names a reward model
            raise UserError(f"the reward {name} is no function; for a model, write {{classifier: {{model: {name}}}}}")
        if name not in _BUILTIN and not is_import_path(name):
            raise UserError(f"unknown reward {name!r}; {suggestion(name, _BUILTIN)} (or write file.py:function)")
        path = _BUILTIN.get(name, name)
        with located("reward"):
            function = load_object(path, folder)
            try:
                signature = inspect.signature(function)
            except ValueError:
                raise UserError(f"{name} does not say what arguments it takes; wrap it in a function") from None
        with located(f"reward {name}"):
            own_keys = _KEYS | ({"classifier": dict} if name == "classifier" else {})
            keys = checked(entry, _option_kinds(function, name in _BUILTIN) | own_keys)
            options = {key: value for key, value in keys.items() if key not in own_keys}
            verifies = keys.get("verifier", name in VERIFIERS or "judge" in keys or "correct_above" in keys)
            if "correct_above" in keys and not verifies:
                raise UserError("correct_above goes only with a verifier; remove it, or verifier: false")
            if name == "judge" and "judge" not in keys:
                raise UserError("it needs a judge, as in {judge: {urls: [http://127.0.0.1:8000/v1], model: NAME}}")
            if name == "classifier" and "classifier" not in keys:
                raise UserError("it needs a model, as in {classifier: {model: NAME_OR_DIR}}")
            if name == "classifier" and keys.keys() & {"judge", "timeout"}:
                raise UserError("it takes no judge, and its timeout goes inside the classifier's mapping")
            timeout = keys.get("timeout", _SECONDS_FOR_A_RESPONSE if name in _BUILTIN else _SECONDS_FOR_A_GROUP)
            if path == VERIFIERS["code"]:  # it keeps the time itself, or a slow program would go unscored
                options["timeout"] = keys.get("timeout", signature.parameters["timeout"].default)
                last_test = options.get("seconds", signature.parameters["seconds"].default)
                timeout = options["timeout"] + last_test + _SECONDS_FOR_A_SANDBOX
            is_verls = not _VERL_FORMS.keys().isdisjoint(signature.parameters)
            reward = cls(
                name=keys.get("name", name.replace(":", ".").rpartition(".")[2]),
                path=path,
                folder=folder,
                signature=signature,
                weight=keys.get("weight", 1.0),
                timeout=timeout,
                role="verifier" if verifies else "shaping" if name in SHAPING or "verifier" in keys else "plain",
                options=options,
                judge=Judge.of(keys["judge"]) if "judge" in keys else None,
                correct_above=keys.get("correct_above", _VERLS_THRESHOLD if is_verls else 0.0),
                is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
                helpers=_helpers(function, signature),
                may_give_verdicts=name not in _BUILTIN and "Verdict" in _source(function),
                classifier=Classifier.of(keys["classifier"], folder) if name == "classifier" else None,
            )
            if reward.timeout <= 0:
                raise UserError("timeout must be positive")
            if reward.is_builtin:  # a call about no responses checks the options
                function(**{name: [] for name in reward.needs}, **options)
        return reward

    @functools.cached_property
    def is_builtin(self) -> bool:
        return self.path in _BUILTIN.values()

    @functools.cached_property
    def runs_code(self) -> bool:
        return self.path == VERIFIERS["code"]

    @functools.cached_property
    def verl_arguments(self) -> tuple[str, ...]:
        """The names under which a function written for verl takes one response, or several. Empty for any other."""
        return next((names for sign, names in _VERL_FORMS.items() if sign in self.signature.parameters), ())

    @functools.cached_property
    def returns_a_list(self) -> bool:
        return self.verl_arguments != VERL_ARGUMENTS

    def accepts(self, score: object) -> bool:
        """Whether this score of its own says that the answer is right."""
        return score.correct if isinstance(score, Verdict) else isinstance(score, float) and score > self.correct_above

    @functools.cached_property
    def needs(self) -> list[str]:
        """The arguments without which it cannot be called."""
        return [
            name
            for name, each in self.signature.parameters.items()
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            and name not in self.options
        ]

    @functools.cached_property
    def needs_gold(self) -> bool:
        return "gold_answers" in self.needs or (self.judge is not None and self.judge.needs_gold)

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuse, before any sampling, a function that needs an argument the dataset cannot give."""
        offered = [*RESERVED_ARGUMENTS, *columns]
        if self.judge is not None:
            self.judge.check_columns(columns)
        try:
            given = dict.fromkeys(self.verl_arguments or offered)
            self.signature.bind(
                **self.select(given | self.named_columns(dict.fromkeys(columns)))
                | dict.fromkeys(self.helpers)
                | self.options
            )
        except TypeError as error:
            raise UserError(
                f"reward {self.name} cannot be called ({error}); it may take {', '.join(offered)}"
            ) from None

    def check_gold(self, gold: object) -> None:
        """A built-in reward would score every response 0 against a structure, or a whole worked solution."""
        if self.runs_code and gold is not None:
            read_tests(gold)
            return
        is_short = gold is None or (type(gold) is str and len(gold) <= _LONGEST_GOLD)
        if not is_short and self.is_builtin and self.needs_gold:
            raise UserError(
                f"the gold answer is {gold!r:.60}, and reward {self.name} needs one short answer; "
                "end it with '#### answer', or set answer_column"
            )

    def doubts_gold(self, gold: object) -> bool:
        """Whether the gold answer is a sentence or a spreadsheet's error, which no formula equals."""
        if "math_answers:" not in self.path or type(gold) is not str:
            return False
        return (gold.count(" ") > 3 and count_words(gold) > 3) or (gold[0] == "#" and gold.isupper())

    def keywords_looked_up(self) -> list[str]:
        """The names that its own source takes from `**kwargs`, as in `kwargs["answer"]` or `kwargs.get("answer")`."""
        rest = next((name for name, each in self.signature.parameters.items() if each.kind is each.VAR_KEYWORD), None)
        source = _source(load_object(self.path, self.folder)) if rest else ""
        return re.findall(rf"""\b{rest}(?:\[|\.get\(|\.pop\()\s*["']([^"']+)""", source)

    def named_columns[T](self, columns: dict[str, T]) -> dict[str, T]:
        """The columns for which the function has a parameter."""
        names = {name.casefold() for name in self.signature.parameters}
        return {name: value for name, value in columns.items() if name.strip().casefold() in names}

    def select[T](self, arguments: dict[str, T]) -> dict[str, T]:
        """The arguments that it takes. A parameter also matches a column in another letter case."""
        parameters = self.signature.parameters
        folded = {name.strip().casefold(): value for name, value in arguments.items()}
        named = {
            name: arguments[name] if name in arguments else folded[name.casefold()]
            for name, each in parameters.items()
            if name.casefold() in folded and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        return arguments | named if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else named


def _option_kinds(function: Callable[..., object], is_builtin: bool) -> dict[str, object]:
    parameters = inspect.signature(function).parameters
    return {
        name: kind
        for name, kind in parameter_kinds(function).items()
        if name not in (*RESERVED_ARGUMENTS, *TRL_HELPERS, *_VERL_FORMS)
        and (not is_builtin or parameters[name].kind is inspect.Parameter.KEYWORD_ONLY)
    }


def _helpers(function: Callable[..., object], signature: inspect.Signature) -> tuple[str, ...]:
    """TRL's further arguments that the function names.

    With `**kwargs`, also those that its code speaks of: other functions may take every argument for a column.
    """
    code = ""
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        while isinstance(function, functools.partial):
            function = function.func
        module = inspect.getmodule(inspect.unwrap(function))
        if (file := getattr(module, "__file__", None)) is None:
            return TRL_HELPERS
        files = {vars(each).get("__file__") for each in list(sys.modules.values()) if inspect.ismodule(each)}
        folder = str(Path(file).parent)
        beside = (each for each in filter(None, files) if each.startswith(folder))
        own = {file, *(each for each in beside if not any(part in each for part in _NOT_A_USERS))}
        code = "".join(
            Path(each).read_text(errors="replace") for each in own if each.endswith(".py") and Path(each).is_file()
        )
    return tuple(name for name in TRL_HELPERS if name in signature.parameters or name in code)


def _source(function: Callable[..., object]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""
