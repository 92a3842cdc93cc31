"""The metadata is in pyproject.toml. This puts examples/ and launch/ into the wheel, for `megatron-rl examples`."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithExamples(build_py):
    def run(self):
        super().run()
        if self.editable_mode:
            return
        shipped = Path(self.build_lib, "megatron_rl", "shipped")
        shutil.rmtree(shipped, ignore_errors=True)
        written = shutil.ignore_patterns("__pycache__", "*.jsonl", "*.parquet", "pictures", "runs")
        for folder in ("examples", "launch"):
            shutil.copytree(folder, shipped / folder, ignore=written)


setup(cmdclass={"build_py": BuildWithExamples})
