"""`python -m benchmarks.budget`: count miniatures of the 8B and 30B recipes, and print a Markdown table."""

import contextlib
import tempfile
from pathlib import Path

from benchmarks.budget import miniatures
from benchmarks.budget.counter import NAMES
from tests import te_on_cpu

_DEPTHS = (2, 4)
"""Every count is linear in the layers, so two depths give it at the real model's."""
_VARIANTS = {"": "", " with training's layers": "--rl-inference-layers training"}


def main() -> None:
    print("\n## The first rank's counts, at the recipe's depth and a miniature's sizes\n")
    print(f"| | {' | '.join(name.capitalize() for name in NAMES)} |\n{'|---' * (len(NAMES) + 1)}|")
    with tempfile.TemporaryDirectory() as root, contextlib.closing(te_on_cpu.Launcher()) as under_te:
        for name, miniature in miniatures.MINIATURES.items():
            for number, (variant, flags) in enumerate(_VARIANTS.items()):
                folders = [Path(root, f"{name}-{number}-{depth}") for depth in _DEPTHS]
                for depth, folder in zip(_DEPTHS, folders, strict=True):
                    miniatures.run(miniature, depth, folder, under_te, flags)
                shallow, deep = map(miniatures.counts_of, folders)
                further = (miniature.layers - _DEPTHS[0]) / (_DEPTHS[1] - _DEPTHS[0])
                rows = {"decoding": f"a decoding step{variant}"} | ({} if flags else {"training": "a trained bin"})
                for kind, title in rows.items():
                    first, second = shallow[kind], deep[kind]
                    counts = (first[each] + further * (second[each] - first[each]) for each in NAMES)
                    print(f"| {name}: {title} | {' | '.join(f'{count:,.0f}' for count in counts)} |", flush=True)


if __name__ == "__main__":
    main()
