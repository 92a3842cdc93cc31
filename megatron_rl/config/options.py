"""The flags that this package adds to Megatron's, and the help. Nothing here imports Megatron until asked."""

import argparse
import textwrap
from collections.abc import Callable
from typing import Any

from megatron_rl.config import algorithm
from megatron_rl.device.gpu.datasheets import DEFAULT_GPU, GPUS
from megatron_rl.runtime.command import positive

# Each table gives a flag as it is typed, and its help. `add_table` reads the type of its value from there.
_GENERAL = {
    "--config FILE": "a YAML file of flags, as in 'train_iters: 10'; the command line wins, and so does a later file",
    "--hf-model NAME_OR_DIR": "Hugging Face model: architecture, tokenizer, chat template, stop tokens and weights",
    "--rl-model-family FILE.py:CLASS": "your own model family, for every model of the run that has one of its "
    "model_types",
    "--rl-output-dir DIR": "where the run writes, and continues from (default: --save, or a new folder in runs/)",
    "--rl-algorithm NAME": f"a set of defaults, over which flags win: {', '.join(algorithm.PRESETS)}; or your own, "
    "as file.py:Class",
    "--rl-max-new-tokens N": "limit on each response (default: up to --inference-max-seq-length in all)",
    "--rl-epochs E": "in place of --train-iters: as many steps as it takes to draw each training row E times",
    "--rl-reference-model M": "KL reference: a Hugging Face model or a Megatron checkpoint (default: the starting "
    "policy)",
    "--rl-replay-rollouts DIR": "train on recorded rollout files, without generating",
    "--rl-export-hf-interval N": "export for transformers every N steps, as well as last; 0 for never",
    "--rl-push-to-hub REPO": "push each export of the policy to this repository; a new one is private",
    "--rl-save-interval-minutes T": "also save after T minutes without a checkpoint, and keep the last two such; 0 for "
    "never (default: 30)",
    "--rl-keep-checkpoints N": "keep only the last N checkpoints, beside those of --save-retain-interval",
    "--rl-keep-rollouts N": "keep only the last N rollout files, and N of evaluations",
    "--rl-keep-exports N": "keep only the last N exports",
    "--rl-dry-run RANKS": "check the flags and data for a launch of that size, in this one process, and stop",
    f"--rl-dry-run-gpu {'|'.join(GPUS)}": "the GPU that a dry run checks the job's memory against (default: this "
    f"machine's, or else {DEFAULT_GPU})",
    "--rl-eval-temperature T": "temperature for held-out prompts (default: greedy for one sample, else as in training)",
    "--rl-eval-samples N": "responses to each held-out prompt, for pass@k up to N (default: the environment's max_k, "
    "or 1)",
    "--rl-reward-workers N": "processes that run rewards, for each generating replica (default: the cores, up to 8)",
    "--rl-endpoint-host HOST": "the address on which agents reach the policy over HTTP (default: 127.0.0.1)",
    "--rl-endpoint-port N": "its port on the first replica; the next have N + 1, … (default: any that is free)",
    "--rl-max-failed-share S": "stop when rewards or episodes fail on more than this share of a rollout batch "
    "(default: 0.5)",
    "--rl-max-empty-batches N": "stop when the filters keep nothing of N rollout batches in a row; 0 for never "
    "(default: 3, or more if they are small)",
    "--rl-keep-sampling-mask": "record the tokens that top-k and top-p left, and take all log-probs within them",
    "--[no-]rl-fp32-logits": "keep a 16-bit model's logits in float32 on a CPU too, as on a GPU (default: off)",
    "--[no-]rl-prefix-sharing": "compute a token that sequences share once in training (default: on)",
    "--rl-inference-layers auto|optimized|training": "generate with Megatron's inference-optimised layers, or with "
    "training's (default: the first, on GPUs where they help)",
    "--rl-peak-tflops T": "one GPU's dense bf16 peak, for throughput/mfu (default: by the GPU's name)",
    "--rl-verbose": "print Megatron's output instead of logging it to a file",
}
_LORA = {
    "--rl-lora-rank N": "train only low-rank adapters, of this rank",
    "--rl-lora-alpha A": "they are scaled by A / rank (default: twice the rank)",
    "--rl-lora-dropout P": "on their inputs (default: 0)",
    "--rl-lora-targets NAME...": "Hugging Face modules, such as q_proj v_proj experts (default: all-linear)",
    "--rl-lora-export adapter|merged": "export an adapter for peft (default), or whole weights",
}
_SERVERS = {
    "--rl-generator-ranks N": "the launch's last N ranks only generate, while the others train",
    "--[no-]rl-push-changes": "send those ranks only the 16-bit weights that a step changed (default: on)",
    "--rl-generator megatron|vllm": "who generates: the training ranks (default), or vLLM servers",
    "--rl-vllm-url URL...": "those servers, such as http://127.0.0.1:8000",
    "--rl-vllm-push folder|nccl": "how weights reach them: a shared folder (default), or vLLM's weight-transfer API",
    "--rl-vllm-push-interval N": "every N steps (default: 1)",
    "--rl-vllm-weights-dir DIR": "that folder (default: the output folder)",
    "--rl-vllm-timeout S": "seconds that a server may take to start, to load weights or to send a token (default: 600)",
    "--[no-]rl-background-episodes": "with vLLM, episodes go on during training, on a thread (default: on with a "
    "lag, unless one is your own code)",
    "--rl-reference-url URL...": "vLLM servers that hold the reference",
    "--rl-offload-reference": "keep the reference in host memory between uses",
    "--rl-teacher-url URL...": "vLLM servers that hold the teacher, for --rl-distill-loss sampled",
    "--rl-offload-teacher": "keep teachers in host memory between uses",
}
IMAGES = {
    "--rl-image-size PIXELS": "an image's longer side is scaled to this; for Qwen, it keeps at most the pixels of "
    "such a square (default: the processor's)",
    "--[no-]rl-image-splitting": "whether it is then cut into tiles, or seen as one (default: the processor's)",
    "--rl-image-tile-size PIXELS": "a tile's side; below the tower's own it is quicker and sees worse (default: the "
    "processor's)",
}
IMAGE_SETTINGS = ["rl_image_size", "rl_image_splitting", "rl_image_tile_size"]
_TYPES: dict[str, Callable[[str], float]] = {
    "N": int,
    "RANKS": int,
    "PIXELS": positive,
    **dict.fromkeys("AEPST", float),
}
_DEFAULTS = {
    "rl_algorithm": algorithm.DEFAULT,
    "rl_save_interval_minutes": 30.0,
    "rl_eval_temperature": 0.0,
    "rl_max_failed_share": 0.5,
    "rl_endpoint_host": "127.0.0.1",
    "rl_fp32_logits": False,
    "rl_prefix_sharing": True,
    "rl_inference_layers": "auto",
    "rl_lora_dropout": 0.0,
    "rl_lora_export": "adapter",
    "rl_generator": "megatron",
    "rl_vllm_push": "folder",
    "rl_vllm_push_interval": 1,
    "rl_vllm_timeout": 600.0,
}

MEGATRON_RL = {
    "--langrl-env-config FILE": "the environment file: datasets and rewards",
    "--grpo-prompts-per-step N": "prompts in a rollout batch (default: 32)",
    "--grpo-group-size N": "responses to each prompt (default: 2)",
    "--grpo-iterations N": "passes over a rollout batch (default: 2)",
    "--grpo-clamp-eps-lower E": "the ratio is clipped below 1 - E (default: 0.01)",
    "--grpo-clamp-eps-upper E": "the ratio is clipped above 1 + E (default: 0.01)",
    "--grpo-kl-beta B": "weight of the KL term; 0 needs no reference (default: 0.001)",
    "--grpo-entropy-term-weight W": "weight of the entropy term (default: 0.0)",
    "--grpo-filter-groups-with-same-reward": "the same as --rl-filter-groups reward",
    "--rl-default-temperature T": "sampling temperature; 0 is greedy (default: 1.0)",
    "--rl-default-top-k K": "sample from the K likeliest tokens (default: off)",
    "--rl-default-top-p P": "sample from the likeliest tokens with mass P (default: off)",
    "--rl-inference-logprobs-is-correction": "weight tokens by trainer / generator probability",
    "--rl-importance-sampling-truncation-coef C": "cap that weight at C",
    "--rl-prompts-per-eval N": "held-out prompts from each environment; -1 for all (default: 32)",
    "--rl-skip-bos-token": "remove the BOS token from the start of each prompt",
    "--no-rl-use-sequence-packing": "put --micro-batch-size whole sequences in each micro-batch",
    "--rl-sequence-packing-algo A": "bins to ranks: balanced (default), fifo or round-robin",
    "--rl-sequence-packing-max-sequences-per-bin N": "responses in one bin (default: 50)",
    "--rl-inference-tensor-model-parallel-size N": "generate on a separate model with this layout",
    "--rl-inference-pipeline-model-parallel-size N": "that model's pipeline stages",
    "--rl-inference-expert-model-parallel-size N": "its expert parallelism",
    "--rl-inference-expert-tensor-model-parallel-size N": "its experts' tensor parallelism",
    "--refit-method M": "how weights reach that model: nccl, gloo, nvshmem or nixl (default: nccl; gloo on CPUs)",
    "--refit-execution-batch-bytes N": "limit on the memory that a refit stages at once",
    "--rl-verify-model-weights-swap": "compare the two models' log-probs after the first refit",
    "--rl-partial-rollouts": "let responses go on across weight updates",
    "--rl-generation-lag L": "rollout batches generated ahead of training (default: 0, or enough to fill the engine)",
    "--rl-max-inflight-requests N": "the same, as (L + 1) x prompts x group size",
    "--rl-submission-granularity R|G|B": "start a rollout, a group or a whole rollout batch (default) at a time",
    "--rl-consumption-granularity G|B": "take groups as they finish, or rollout batches in order (default)",
    "--rl-durable-rollout-bank": "write each finished group and model call to disk, so that a killed run reuses it",
    "--rl-rollout-bank-dir DIR": "where (default: rollout_bank in --save)",
    "--rl-rollout-bank-max-bytes N": "warn when the bank is larger",
    "--rl-training-cuda-graphs": "keep CUDA graphs on in training too; bins are then padded",
    "--rl-offload-optimizer-during-inference": "lend the optimizer's and the gradients' memory to generation",
    "--rl-offload-inference-model-weights": "keep a separate model for generation in host memory while training",
    "--rl-inference-model-unified-memory-level 1": "allocate that model in CUDA's unified memory",
    "--rl-rollout-only": "collect and record rollouts, with no updates",
    "--rl-profile": "write each rank's time in each phase, as JSON Lines and CSV",
    "--rl-profile-dir DIR": "where (default: profiles in --save)",
}

MEGATRON_COMMON = {
    "--train-iters N": "optimizer steps",
    "--lr LR": "peak learning rate; see also --lr-decay-style and --lr-warmup-iters",
    "--global-batch-size N": "rollouts in an optimizer step (default: prompts x group size)",
    "--seq-length N": "tokens in a bin, which sets training memory (default: the longest sequence; more on GPUs)",
    "--inference-max-seq-length N": "limit on prompt and response together (default: --seq-length)",
    "--eval-interval N": "evaluate every N steps, as well as first and last",
    "--save-interval N": "checkpoint every N steps, as well as last",
    "--async-save": "write checkpoints while training goes on",
    "--exit-duration-in-mins N": "save and stop after the step that passes N minutes",
    "--load DIR --ckpt-step N": "with a new --rl-output-dir: branch from that run's step N",
    "--seed N": "fixes the prompt order and every sample (default: 1234)",
    "--pretrained-checkpoint DIR": "start from a Megatron checkpoint, with Megatron's architecture flags",
    "--moe-enable-routing-replay": "train with the experts that generation chose",
    "--cuda-graph-impl local": "generate in CUDA graphs",
    "--fp8-format hybrid": "FP8 layers, with Transformer Engine; see also --fp8-recipe and --fp8-param-gather",
    "--rl-kv-cache-management-mode M": "the KV cache while training: persist (default), offload or recompute",
    "--help-all": "list all of Megatron's flags too",
}


def add_table(parser: argparse._ActionsContainer, table: dict[str, str]) -> None:
    for usage, text in table.items():
        flag, _, value = usage.replace("[no-]", "").partition(" ")
        default = _DEFAULTS.get(flag[2:].replace("-", "_"))
        if "[no-]" in usage:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=default, help=text)
        elif not value:
            parser.add_argument(flag, action="store_true", help=text)
        elif "|" in value:
            parser.add_argument(flag, choices=value.split("|"), default=default, help=text)
        else:
            nargs = "+" if value.endswith("...") else None
            parser.add_argument(
                flag, type=_TYPES.get(value, str), nargs=nargs, metavar=value, default=default, help=text
            )


def add_flags(parser: argparse.ArgumentParser, algorithm_name: str = algorithm.DEFAULT) -> None:
    group = parser.add_argument_group("megatron_rl")
    add_table(group, _GENERAL | _LORA | _SERVERS | IMAGES)
    for name in ("dist_ckpt_optim_fully_reshardable", "moe_permute_fusion"):  # Megatron has these off by default
        group.add_argument(f"--no-{name.replace('_', '-')}", action="store_false", dest=name)
    for section in algorithm.options(algorithm_name).values():
        for flag, parsing in section.items():
            taken = {*parser._option_string_actions, *(action.dest for action in parser._actions), "rank", "world_size"}
            if taken & {flag, f"--no-{flag[2:]}", flag[2:].replace("-", "_")}:
                raise algorithm.clash(algorithm_name, flag)
            group.add_argument(flag, **parsing)


_FOR_EVALUATION = """
    --hf-model --rl-eval-samples --rl-eval-temperature --rl-default-top-k --rl-default-top-p --rl-max-new-tokens
    --inference-max-seq-length --rl-skip-bos-token --rl-reward-workers --rl-output-dir --seed
    --rl-generator --rl-vllm-url --config"""


def short_help(algorithm_name: str = algorithm.DEFAULT) -> str:
    usage = "usage: megatron-rl train --hf-model M --langrl-env-config ENV.yaml --train-iters N --lr LR [flags]"
    sections = {
        "RL flags": _GENERAL | MEGATRON_RL,
        "Common Megatron flags": MEGATRON_COMMON,
        "LoRA": _LORA,
        "Generator ranks, vLLM servers, and where the reference and the teacher live": _SERVERS,
        "Images": IMAGES,
        **{title: _described(table) for title, table in algorithm.options(algorithm_name).items()},
    }
    return _help(usage, sections)


def evaluation_help() -> str:
    usage = (
        "usage: megatron-rl eval ENV.yaml --hf-model NAME_OR_DIR [flags]\n\n"
        "Prints pass@k, with its 95% interval, for each environment's held-out prompts. Training's launchers and its\n"
        "flags for layouts, tokenizers and checkpoints work here too."
    )
    known = _GENERAL | _SERVERS | MEGATRON_RL | MEGATRON_COMMON
    table = {flag: text for flag, text in known.items() if flag.split()[0] in _FOR_EVALUATION.split()}
    table |= {"--rl-prompts-per-eval N": "prompts from each environment (default: all)"} | IMAGES
    return _help(usage, {"flags": table})


def _described(table: dict[str, dict[str, Any]]) -> dict[str, str]:
    described = {}
    for flag, parsing in table.items():
        name = f"--[no-]{flag[2:]}" if parsing.get("action") is argparse.BooleanOptionalAction else flag
        count = parsing["nargs"] if isinstance(parsing.get("nargs"), int) else 1
        value = " ".join([parsing.get("metavar") or "|".join(parsing.get("choices", ""))] * count)
        described[f"{name} {value}"] = parsing["help"]
    return described


def _help(usage: str, sections: dict[str, dict[str, str]]) -> str:
    lines = [usage]
    for title, table in sections.items():
        lines += ["", f"{title}:"]
        for flag, text in table.items():
            wrapped = textwrap.wrap(text, 66, break_on_hyphens=False)
            if len(flag) > 31:
                wrapped.insert(0, "")
            lines += [f"  {flag:32}{wrapped[0]}".rstrip(), *(" " * 34 + line for line in wrapped[1:])]
    return "\n".join(lines)


def full_help(algorithm_name: str) -> str:
    from megatron.training.arguments import add_megatron_arguments

    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False, formatter_class=_PlainFormatter)
    return f"{short_help(algorithm_name)}\n\nAll of Megatron's flags:\n\n{add_megatron_arguments(parser).format_help()}"


class _PlainFormatter(argparse.HelpFormatter):
    def _expand_help(self, action: argparse.Action) -> str:
        """Megatron's help texts hold bare percent signs, which argparse would take for formats."""
        return (action.help or "").replace("%%", "%")
