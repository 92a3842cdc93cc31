"""A stage's own process. Its one argument is the plan, as JSON."""

import importlib
import json
import sys

from benchmarks.stages.plan import STAGES, Plan
from megatron_rl.cli.preflight import check_packages
from megatron_rl.errors import UserError
from megatron_rl.runtime.command import mistakes_exit_2


def main() -> None:
    plan = Plan(**json.loads(sys.argv[1]))
    with mistakes_exit_2():
        try:
            check_packages()
        except UserError as error:
            raise UserError(f"{error}; scripts/pack_wheels.sh packs megatron-core") from None
        from benchmarks.stages.stage import Stage

        stage = Stage(plan)
        stage.check_the_plan()
    stage.describe()
    importlib.import_module(f"benchmarks.stages.{STAGES[plan.name]}").perform(stage)


if __name__ == "__main__":
    main()
