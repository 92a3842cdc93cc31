"""Modules that have moved stay importable under their old paths, for users' programs and for pickled names."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Old path: new path, both below `megatron_rl`.
MOVED = {
    "algorithms.reward_model": "algorithms.auxiliary",
    "cli.algorithm": "config.algorithm",
    "cli.algorithm_flags": "config.algorithm_flags",
    "cli.assemble": "config.assemble",
    "cli.checkpointing": "config.checkpointing",
    "cli.command": "runtime.command",
    "cli.continuation": "config.continuation",
    "cli.damage": "config.damage",
    "cli.environments": "config.environments",
    "cli.failures": "runtime.failures",
    "cli.flags": "config.options",
    "cli.folders": "config.folders",
    "cli.footprint": "config.footprint",
    "cli.graphs": "config.graphs",
    "cli.hybrid": "config.hybrid",
    "cli.identity": "config.identity",
    "cli.image_flags": "config.options",
    "cli.images": "config.images",
    "cli.inference_layers": "config.inference_layers",
    "cli.kernels": "config.layers",
    "cli.lag": "config.sampling",
    "cli.launch": "runtime.launch",
    "cli.layers": "config.layers",
    "cli.layout": "config.layout",
    "cli.log": "runtime.log",
    "cli.lora": "config.lora",
    "cli.memory": "config.memory",
    "cli.memory_defaults": "config.memory_defaults",
    "cli.models": "config.models",
    "cli.parsing": "config.parsing",
    "cli.sampling": "config.sampling",
    "cli.saved_optimizer": "config.saved_optimizer",
    "cli.sizes": "config.sizes",
    "cli.start": "config.start",
    "cli.summary": "config.summary",
    "cli.support": "config.support",
    "cli.terminal": "runtime.terminal",
    "cli.version": "runtime.version",
    "cli.vllm": "config.vllm",
    "cli.vllm_flags": "config.options",
    "cli.watchdog": "runtime.watchdog",
    "generation.controller": "generation.megatron.controller",
    "generation.engine": "generation.megatron.generator",
    "generation.engine_parts": "generation.megatron.engine",
    "generation.engine_settings": "generation.megatron.settings",
    "generation.graphs": "generation.megatron.graphs",
    "generation.group_context": "generation.megatron.group_context",
    "generation.host_groups": "generation.megatron.host_groups",
    "generation.image_wrapper": "generation.megatron.image_wrapper",
    "generation.inference_model": "generation.megatron.inference_model",
    "generation.responses": "generation.megatron.responses",
    "generation.sampler": "generation.megatron.sampler",
    "generation.statistics": "generation.megatron.statistics",
    "generation.whole_sequences": "generation.megatron.whole_sequences",
    "packing.dealing": "packing.balancing",
    "training.agreement": "rollouts.agreement",
    "training.collector": "rollouts.collector",
    "training.console": "runtime.console",
    "training.course": "rollouts.data_cursor",
    "training.diagnostics": "metrics.diagnostics",
    "training.evaluation": "metrics.evaluation",
    "training.event_files": "metrics.event_files",
    "training.flops": "metrics.flops",
    "training.handover": "rollouts.offload",
    "training.lookahead": "rollouts.buffer",
    "training.passes": "runtime.passes",
    "training.profile": "metrics.profile",
    "training.progress": "metrics.progress",
    "training.ranks": "runtime.ranks",
    "training.record": "metrics.record",
    "training.remote": "rollouts.remote",
    "training.rollout_files": "rollouts.rollout_files",
    "training.second_model": "training.auxiliary",
    "training.shared_file": "runtime.shared_file",
    "training.sources": "rollouts.sources",
    "training.steering": "training.optimizer_hooks",
    "training.vitals": "runtime.heartbeat",
    "training.workbench": "training.model_runner",
}


class OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "megatron_rl" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        """Python returns whatever it then finds in `sys.modules`, so both paths give one and the same module."""
        old = module.__name__.partition(".")[2]
        sys.modules[module.__name__] = importlib.import_module(f"megatron_rl.{MOVED[old]}")
