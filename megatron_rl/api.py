"""Training and evaluation from a script or a notebook. docs/python.md describes them."""

import contextlib
import inspect
import itertools
import numbers
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.config.file import CONFIG_FILE, CommandLine, flag_of, flag_words, hint_for_trl
from megatron_rl.config.inputs import Inputs
from megatron_rl.errors import UserError
from megatron_rl.jsonl import read_jsonl
from megatron_rl.runtime.children import run_ranks
from megatron_rl.runtime.launch import is_one_of_several

type Config = str | os.PathLike[str] | Mapping[str, object] | None


@dataclass(frozen=True)
class Run:
    output_dir: Path
    metrics: list[dict[str, float | None]] = field(repr=False)
    """The lines of metrics.jsonl: one for each step, after iteration 0 for the evaluation before training."""
    model_dir: Path | None
    """The latest export, which transformers loads. None if nothing was exported."""


def train(config: Config = None, *, ranks: int = 1, **flags: object) -> Run:
    """Run `megatron-rl train` in `ranks` processes on this machine, and wait for it.

    `config` is a config file or a mapping, and keywords win over it. Both take any flag, as in `train_iters=10`.
    `dataset`, `rewards` and the other keys of `agent_args` stand for an environment file. A dataset may be a
    `datasets.Dataset` or a list of dicts, a reward any callable, and `rl_algorithm` or `agent_type` a class.

    A mistake raises `UserError`. An interrupt saves a checkpoint, and then raises `KeyboardInterrupt`.
    """
    return _run("train", config, ranks, flags)


def evaluate(config: Config = None, *, ranks: int = 1, **flags: object) -> Run:
    """Run `megatron-rl eval`, with the same arguments as `train`. The scores are in the result's `metrics[0]`."""
    return _run("eval", config, ranks, flags)


def _run(command: str, config: Config, ranks: int, flags: Mapping[str, object]) -> Run:
    _check_launch(ranks)
    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise UserError(f"config is a {type(config).__name__}; give a config file's path, or a mapping")
    stored = {str(key).replace("-", "_"): value for key, value in config.items()} if isinstance(config, Mapping) else {}
    keywords = {key: value for key, value in (*stored.items(), *flags.items()) if value is not None}
    words = [f"--config={os.fspath(config)}"] if isinstance(config, str | os.PathLike) else []
    output_dir = _output_dir(CommandLine.read(words), keywords)
    folder = output_dir.absolute() / "inputs"
    inputs = Inputs(folder)

    def reword(text: str) -> str:
        for path, label in inputs.labels.items():
            text = text.replace(path, label)
        return text

    with _removed_unless_used(output_dir, inputs):
        if environment := inputs.take_environment(keywords, only_evaluates=command == "eval"):
            keywords["langrl_env_config"] = environment
        for key, value in (keywords | {"rl_output_dir": output_dir}).items():
            _check_value(key, value)
            if callable(value):
                value = folder / inputs.store_callable(key, value)
            elif isinstance(value, str | Path) and str(value).startswith("~/"):  # as a shell would
                value = os.path.expanduser(value)
            words += flag_words(flag_of(key), value)
        try:
            run_ranks([command, *words], ranks, reword)
        except KeyboardInterrupt as interrupt:
            if command == "train" and (output_dir / CONFIG_FILE).exists():
                interrupt.add_note(f"the same call continues the run, with rl_output_dir={str(output_dir)!r}")
            raise
    metrics = output_dir / "metrics.jsonl"
    return Run(
        output_dir.absolute(),
        [line for _, line in read_jsonl(metrics)] if metrics.exists() else [],
        max(output_dir.absolute().glob("hf/iter_" + "[0-9]" * 7), default=None),
    )


def _check_launch(ranks: int) -> None:
    if not isinstance(ranks, int) or ranks < 1:
        raise UserError(f"ranks is {ranks!r}; give a number of processes, from 1")
    if is_one_of_several():
        raise UserError(
            "this process is one rank of several, and would start ranks of its own; run the script once with "
            "ranks=N, or launch megatron-rl train --config FILE"
        )


def _check_value(key: str, value: object) -> None:
    """A loaded model or a trainer's config would otherwise become a flag's text."""
    is_plain = isinstance(value, str | os.PathLike | numbers.Number | list | tuple | dict)
    if not (is_plain or inspect.isclass(value) or inspect.isroutine(value)):
        hint = hint_for_trl(key) or "a flag takes a name, a path, a number, a list or a class"
        raise UserError(f"{key} is a {type(value).__name__} object; {hint}")


def _output_dir(config: CommandLine, keywords: Mapping[str, object]) -> Path:
    """As the command would choose it. The inputs go there before the command starts."""
    for key in ("rl_output_dir", "save"):
        if given := keywords.get(key) or config.value(flag_of(key)):
            return Path(str(given)).expanduser()
    name = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(Path(each) for each in names if not os.path.exists(each))


@contextlib.contextmanager
def _removed_unless_used(output_dir: Path, inputs: Inputs) -> Iterator[None]:
    """A refused call leaves nothing behind. An accepted one has written a config.yaml that names its inputs."""
    new_folders = [path for path in (output_dir / "inputs", output_dir, *output_dir.parents) if not path.exists()]
    try:
        yield
    finally:
        config = output_dir / CONFIG_FILE
        named = config.read_text(errors="replace") if config.is_file() else ""
        if not any(path.name in named for path in inputs.new_files):
            with contextlib.suppress(OSError):  # a folder that is not empty stays
                for path in inputs.new_files:
                    path.unlink(missing_ok=True)
                if output_dir in new_folders and not named:
                    (output_dir / ".lock").unlink(missing_ok=True)
                for folder in filter(Path.exists, new_folders):
                    folder.rmdir()
