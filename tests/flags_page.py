"""Writes the tables of docs/flags.md from the parsers: python -m tests.flags_page"""

import argparse
import contextlib
import io
import re
from pathlib import Path
from unittest import mock

from megatron_rl.cli.main import main
from megatron_rl.config import algorithm, options

PAGE = Path(__file__).parent.parent / "docs" / "flags.md"
MARK = "<!-- The rest is written by: python -m tests.flags_page -->\n"
_STATED_DEFAULT = re.compile(r" ?\(default(?:: (.*))?\)(?:$|(?=[,; ]))")
# What neither the parser nor an algorithm's field says.
_DEFAULTS = {
    "--steps": "all",
    "--rl-reward-model-min-lr": "OREAL a fifth of the peak; PRIME the peak",
}
_MEANINGS = {
    "--dtype": "of the exported weights",
    "--output": "the page to write",
    "--no-dist-ckpt-optim-fully-reshardable": "save the distributed optimizer as flat buffers, for one layout",
    "--no-moe-permute-fusion": "send tokens to their experts without Transformer Engine's kernels",
}


class _Built(BaseException):
    pass


def _run(*words):
    with mock.patch("sys.argv", ["megatron-rl", *words]), contextlib.redirect_stdout(io.StringIO()) as out:
        main()
    return out.getvalue()


def command_parsers():
    """Of all but `train` and `eval`, which use Megatron's. Each command is stopped as it begins to parse."""

    def stop(parser, *args, **options):
        raise _Built(parser)

    parsers = {}
    for name in re.findall(r"^  (?!train |eval )([a-z]+)  ", _run("--help"), re.MULTILINE):
        try:
            with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
                _run(name)
        except _Built as built:
            (parsers[name],) = built.args
    return parsers


def _shown(value):
    return "" if value is None else algorithm.shown(value)


def _algorithms_default(dest):
    """Under each built-in class that has the flag."""
    values = {}
    for declared in map(algorithm.Declared, algorithm.BUILT_IN):
        if dest in declared.field_defaults:
            values[type(declared.plain).__name__] = _shown((declared.field_defaults | declared.defaults)[dest])
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    return "; ".join(f"{name} {value}" for name, value in values.items())


def _row(usage, text, default=""):
    stated = _STATED_DEFAULT.search(text)
    cells = (
        f"`{usage}`",
        (stated and stated[1]) or default,
        _STATED_DEFAULT.sub("", text) if stated and (stated[1] or default) else text,
    )
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _action_row(action):
    name = action.option_strings[0] if action.option_strings else action.metavar or action.dest.upper()
    usage = f"--[no-]{name[2:]}" if isinstance(action, argparse.BooleanOptionalAction) else name
    if action.option_strings and action.nargs != 0:
        value = action.metavar or "|".join(action.choices or [action.dest.upper()])
        usage += f" {value}" * (action.nargs if isinstance(action.nargs, int) else 1)
    default = _algorithms_default(action.dest) or _shown(action.default)
    text = action.help or ""
    if not _STATED_DEFAULT.sub("", text):
        text = f"{_MEANINGS.get(name, '')} {text}".strip()
    return _row(usage, text, "off" if action.const is False else _DEFAULTS.get(name, default))


def _table(title, rows):
    return "\n".join(["", title, "", "| Flag | Default | Meaning |", "|---|---|---|", *rows, ""])


def tables():
    options.add_flags(parser := argparse.ArgumentParser(add_help=False))
    place = {}  # each flag's section in the help
    for title, body in re.findall(r"^(\S.*):\n((?:  .*\n?)+)", options.short_help(), re.MULTILINE):
        place |= dict.fromkeys((f"--{name}" for name in re.findall(r"^  --(?:\[no-\])?(\S+)", body, re.M)), title)
    sections = {}
    for action in parser._actions:
        sections.setdefault(place.get(action.option_strings[0], "RL flags"), []).append(_action_row(action))
    sections["Megatron's own RL flags"] = [_row(*entry) for entry in options.MEGATRON_RL.items()]
    parts = ["\n## `train` and `eval`\n", *(_table(f"### {title}", rows) for title, rows in sections.items())]
    for name, own in command_parsers().items():
        if rows := [_action_row(action) for action in own._actions if action.dest != "help"]:
            parts.append(_table(f"## `{name}`", rows))
    return "".join(parts)


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page())
