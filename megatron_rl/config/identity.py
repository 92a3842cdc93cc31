"""Describing a run, so that a later command can be compared with it."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from megatron_rl.config import algorithm
from megatron_rl.config.file import is_same_path
from megatron_rl.config.flags import Flags
from megatron_rl.config.start import ARCHITECTURE_MEGATRON_OMITS, Start
from megatron_rl.digests import digest
from megatron_rl.envs import Agent, DatasetAgent, SFTAgent
from megatron_rl.envs.ecosystems.service import ServiceAgent
from megatron_rl.envs.mix import Entry
from megatron_rl.jsonl import JsonObject
from megatron_rl.loading import load_object
from megatron_rl.models.huggingface import open_model
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.storage.checkpoints import CheckpointFolder
from megatron_rl.storage.state import Identity

REPLAY, ORDER = "the replayed rollouts", "order of prompts"
_ARCHITECTURE = f"""
    num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels normalization swiglu squared_relu
    position_embedding_type rotary_base rotary_percent rotary_interleaved add_bias_linear add_qkv_bias num_experts
    untie_embeddings_and_output_weights moe_router_topk moe_router_score_function moe_router_pre_softmax
    mamba_state_dim mamba_head_dim mamba_num_groups mamba_num_heads
    moe_router_topk_scaling_factor rl_lora_rank rl_lora_alpha rl_lora_targets {ARCHITECTURE_MEGATRON_OMITS}"""
# What these name is known by its content, or is where and on what the run lives.
_PLACES = """
    hf_model tokenizer_model pretrained_checkpoint load save langrl_env_config rl_output_dir rl_replay_rollouts
    rl_reference_model rl_model_family rl_dry_run rl_dry_run_gpu dataset eval_dataset
    rl_vllm_url rl_vllm_push rl_vllm_weights_dir rl_vllm_timeout rl_reference_url rl_offload_reference
    rl_inference_layers rl_peak_tflops rl_endpoint_host rl_endpoint_port rl_teacher_url rl_offload_teacher
    rl_push_to_hub rl_generator_ranks rl_push_changes rl_background_episodes replay_calls"""
_SERVICE_PLACES = ("url", "env_server_host_port", "python", "max_sessions", "startup_timeout")
_TEXT_FOR_A_TOKENIZER = "What is 76 + 1?\n\n  Ça dépend: $\\frac{x_1}{2}$ 答案"
_FILES_FOR_A_CHECKPOINT, _BYTES_FROM_A_FILE = 16, 2**16

# A setting that neither of these matches is taken to change what is sampled or how it is scored.
_CHANGES_ONLY_ROUNDING = re.compile(
    r"parallel|pipeline|overlap|recompute|distributed|packing|prefix_sharing|refit|^seq_length|micro_batch"
    r"|^save_|_save|ckpt_|^no_load|finetune|^exit_|^log_|_log_|logging|wandb|tensorboard|verbose|profile|bank"
    r"|_keep_(?!sampling)|eval|export|workers|max_failed|max_empty|^inference_(?!max_seq_length|.*logprobs)"
    r"|cuda_graph|offload|kv_cache|static_kv|unified_memory|transformer_impl|fusion|flash_att|attention_backend"
)
_CHANGES_ONLY_THE_UPDATE = re.compile(
    r"^(min_)?lr|weight_decay|^adam|clip_grad|^train_|^rl_epochs|opt_param_scheduler|clamp|_kl_(?!in_reward)|entropy"
    r"|^reference"
)


def changes_the_weights(setting: str) -> bool:
    env_id, _, key = setting.rpartition(": ")
    return key not in ("eval_split", "max_k") if env_id else not _CHANGES_ONLY_ROUNDING.search(key)


def changes_the_rollouts(setting: str) -> bool:
    return changes_the_weights(setting) and (": " in setting or not _CHANGES_ONLY_THE_UPDATE.search(setting))


def describe_run(
    flags: Flags,
    start: Start,
    tokenizer: PromptTokenizer | None,
    entries: list[Entry],
    recorded: list[Path],
    teachers: Mapping[str, str | None],
) -> Identity:
    """`teachers` are by environment, with None for one on servers."""

    def weights_of(name: str | None) -> str | None:
        return weights_digest(name, family=flags.rl_model_family) if name else "the starting model"

    models = {
        "starting model": weights_digest(start.checkpoint, start.checkpoint_step)
        or (start.huggingface and start.huggingface.fingerprint()),
        "tokenizer": tokenizer and digest(tokenizer.encode_piece(_TEXT_FOR_A_TOKENIZER, special=False)),
        "reference": weights_of(flags.rl_reference_model),
    }
    declared = algorithm.load(flags.rl_algorithm)
    for flag in declared.weights:
        models[algorithm.role(flag.model)] = weights_of(flags[flag.argument])
    digests = {name: weights_of(name) if name else "on servers" for name in set(teachers.values())}
    models |= {f"{env_id}'s teacher model": digests[name] for env_id, name in teachers.items()}
    trained_on = [
        entry for entry in entries if entry.weight > 0 and (not recorded or isinstance(entry.agent, SFTAgent))
    ]
    data = {entry.agent.env_id: _data_digest(entry.agent, start) for entry in trained_on}
    data |= {REPLAY: _sampled_bytes(recorded[:1])} if recorded else {}
    of_algorithms = [*algorithm.BUILT_IN_FLAGS, *declared.own_flags]
    names = {flag.argument for flag in of_algorithms}
    presets = {
        name: value for name, value in flags.values.items() if name.startswith(("rl_", "grpo_")) or name in names
    }
    places = {*_PLACES.split(), *(flag.argument for flag in of_algorithms if flag.names_weights)}
    settings = {**presets, **flags.typed, **flags.recorded}
    settings = {name: value for name, value in settings.items() if name in flags.defaults}
    settings = {name: value for name, value in settings.items() if name not in places}
    settings["inference_max_seq_length"] = flags.inference_max_seq_length  # it follows --seq-length, unless given
    saved = start.state.identity.settings if start.state else {}
    settings |= {name: saved[name] for name in settings if is_same_path(name, saved.get(name), settings[name])}
    for entry in trained_on:
        settings |= {f"{entry.agent.env_id}: {name}": value for name, value in _environment(entry).items()}
    known = {role: value for role, value in models.items() if value}
    return Identity(as_stored(_architecture(flags)), known, data, as_stored(settings), start.checkpoint_step)


def as_stored(values: Mapping[str, object]) -> JsonObject:
    return json.loads(json.dumps(values, default=str))


def _architecture(flags: Flags) -> dict[str, object]:
    layers = {"layer pattern": (flags.hybrid_layer_pattern or "").replace("|", "") or None}
    return {name: flags[name] for name in _ARCHITECTURE.split() if name in flags.values} | layers


def _data_digest(agent: Agent, start: Start) -> str:
    """Data that has not changed keeps the name that the run's checkpoints have for it."""
    own, saved = agent.fingerprint(), start.state and start.state.identity.data.get(agent.env_id)
    return saved if saved and saved != own and saved == agent.former_fingerprint() else own


def _environment(entry: Entry) -> dict[str, object]:
    """As digests, since an environment's arguments may hold a secret."""
    places = [*_PLACES.split(), *(_SERVICE_PLACES if isinstance(entry.agent, ServiceAgent) else ())]
    keys = {name: digest(value) for name, value in entry.arguments.items() if name not in places}
    if isinstance(entry.agent, DatasetAgent) and entry.agent.training is not None:
        keys[ORDER] = digest(entry.agent.epoch_rows.astype("<i8").tobytes())
    functions = [load_object(each.path, each.folder) for each in entry.agent.rubric.rewards.values()]
    return {**keys, "weight": entry.weight, "code": digest(list(map(_users_source, [type(entry.agent), *functions])))}


def _users_source(code: Callable[..., object]) -> bytes | None:
    if (getattr(code, "__module__", None) or "").startswith("megatron_rl."):
        return None
    try:
        return Path(inspect.getfile(inspect.unwrap(code))).read_bytes()
    except (TypeError, OSError):
        return None


def weights_digest(name: str | None, step: int | None = None, family: str | None = None) -> str | None:
    if name is None:
        return None
    if (folder := CheckpointFolder(Path(name)).find(step)) is None:
        return open_model(name, family).fingerprint()
    files = sorted(path for pattern in ("*.distcp", "mp_rank_*/model*.pt") for path in folder.glob(pattern))
    return _sampled_bytes(files[:_FILES_FOR_A_CHECKPOINT])


def _sampled_bytes(files: list[Path]) -> str:
    samples = []
    for path in files:
        with path.open("rb") as file:
            for quarter in range(4):
                file.seek(path.stat().st_size * quarter // 4)
                samples.append(file.read(_BYTES_FROM_A_FILE))
    return digest(samples)
