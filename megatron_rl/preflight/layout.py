"""The user's layout and precision flags, sorted by the runs that take them, and a model that fits them."""

import dataclasses
import math
import re
from dataclasses import dataclass

from megatron_rl.config.algorithm import BUILT_IN_FLAGS
from megatron_rl.errors import UserError
from megatron_rl.preflight.families import FAMILIES
from megatron_rl.preflight.workload import Size

FP8 = r"fp8|-bf16$(?<!^--bf16)"
GRAPHS = r"cuda-graph"
SEPARATE_MODEL = r"^--rl-inference-.*-parallel-size"
GENERATION = r"^--(rl-)?inference-|^--refit-|^--rl-(offload|kv)-|routing-replay|chunked-prefill"
# The checks choose the model, the data, the loss, the optimizer's settings and the folders.
_NOT_THE_USERS = re.compile(
    r"^--(hf-model|langrl-|grpo-|train-|(min-)?lr|adam-|optimizer$|weight-decay|clip-grad|seq-length"
    r"|global-batch-size|inference-max-seq-length|(no-)?save|(no-)?load|pretrained-|finetune|exit-|eval-|skip-train)"
    r"|^--rl-(?!inference-.*-parallel-size|inference-layers|offload-|kv-|.*cuda-graph|.*sequence-packing|prefix-sharing)"
)
_FEWEST_EXPERTS = 8


@dataclass(frozen=True)
class Layout:
    flags: dict[str, list[str]]
    """Each flag, with its values."""

    @classmethod
    def parse(cls, words: list[str]) -> "Layout":
        flags: dict[str, list[str]] = {}
        values = None
        for word in words:
            if word.startswith("--"):
                flag, *values = word.split("=", 1)
                flags[flag] = values
            elif values is None:
                raise UserError(f"{word} is not a flag; give the layout's flags alone, without a recipe or command")
            else:
                values.append(word)
        of_algorithms = {flag.name for flag in BUILT_IN_FLAGS}
        if own := next((flag for flag in flags if flag in of_algorithms or _NOT_THE_USERS.search(flag)), None):
            raise UserError(f"{own} is for the checks to choose; give only flags for layout, precision and memory")
        if "--fp16" in flags:
            raise UserError("the checks have no tolerances for --fp16; remove it")
        return cls(flags)

    @classmethod
    def of(cls, text: str) -> "Layout":
        return cls.parse(text.split())

    def __bool__(self) -> bool:
        return bool(self.flags)

    def __or__(self, other: "Layout") -> "Layout":
        return Layout(self.flags | other.flags)

    def only(self, pattern: str) -> "Layout":
        return Layout({flag: values for flag, values in self.flags.items() if re.search(pattern, flag)})

    def without(self, *patterns: str) -> "Layout":
        return Layout({flag: values for flag, values in self.flags.items() if not re.search("|".join(patterns), flag)})

    def words(self) -> list[str]:
        return [word for flag, values in sorted(self.flags.items()) for word in (flag, *values)]

    def value(self, flag: str, default: str) -> str:
        return " ".join(self.flags.get(flag, [default]))

    def count(self, flag: str, default: int = 1) -> int:
        if not re.fullmatch(r"[1-9]\d*", text := self.value(flag, str(default))):
            raise UserError(f"{flag} is {text!r}; it must be a number from 1")
        return int(text)

    def fit(self, size: Size) -> Size:
        """Enough layers for the stages, and experts if any flag is about them. Counts that the user gives win."""

        def both(kind: str) -> int:
            return math.lcm(*(self.count(f"--{role}{kind}-model-parallel-size") for role in ("", "rl-inference-")))

        per_stage = self.count("--num-layers-per-virtual-pipeline-stage")
        chunks = self.count("--num-virtual-stages-per-pipeline-rank", 2 if self.only("per-virtual-pipeline") else 1)
        unit = both("pipeline") * chunks * per_stage
        ends = len(self.only(r"^--account-for-.*-in-pipeline-split").flags)
        layers = self.count("--num-layers", -(-(size.layers + ends) // unit) * unit - ends)
        experts = math.lcm(_FEWEST_EXPERTS, both("expert"))
        has_experts = both("expert") > 1 or bool(self.only(r"^--moe-|^--num-experts|expert-tensor"))
        kind, sharing_heads = FAMILIES[size.family], both("tensor")
        if has_experts and kind.with_experts is None:
            raise UserError(f"--family {size.family} has no experts; remove the flags for them")
        has_experts = has_experts or kind.with_experts == kind.model_type
        if "linear_num_key_heads" in kind.keys(size):  # context-parallel ranks share these out too
            sharing_heads *= self.count("--context-parallel-size")
        return dataclasses.replace(
            size,
            layers=layers,
            heads=math.lcm(size.heads, sharing_heads),
            experts=self.count("--num-experts", experts) if has_experts else 0,
        )
