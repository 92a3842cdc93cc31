"""`megatron-rl eval`: training's own program, with no steps."""

import sys

from megatron_rl.cli import train
from megatron_rl.config.file import CommandLine
from megatron_rl.config.options import evaluation_help


def main() -> None:
    words = sys.argv[1:]
    if not words or {"-h", "--help"} & set(words):
        print(evaluation_help())
        return
    for index, word in enumerate(words):
        is_a_value = words[index - 1] in ("--langrl-env-config", "--config")
        is_positional = index == 0 or (word.endswith((".yaml", ".yml")) and not is_a_value)
        if is_positional and not word.startswith("-"):
            words.insert(index, "--langrl-env-config")
            break
    if CommandLine.read_if_sound(words).value("--rl-prompts-per-eval") is None:
        words.append("--rl-prompts-per-eval=-1")
    sys.argv[1:] = ["--skip-train", *words]
    train.main()
