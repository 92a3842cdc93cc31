"""From the flags to what a run asks of vLLM servers, as its generator and as its reference."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import httpx

from megatron_rl.algorithms import Algorithm
from megatron_rl.config import models
from megatron_rl.config.algorithm import load
from megatron_rl.config.flags import Flags
from megatron_rl.config.lora import lora_of
from megatron_rl.config.settings import logprob_temperature, training_sampling_of
from megatron_rl.config.start import Start
from megatron_rl.device.machine import NO_GPU, has_gpu
from megatron_rl.digests import digest
from megatron_rl.endpoints import is_plain_url
from megatron_rl.errors import UserError
from megatron_rl.generation.vllm.fleet import VllmSettings, fitting_modes
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora import Lora
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.training.reference import LocalSource, ReferenceSource, RemoteSource, WithoutAdapters
from megatron_rl.training.settings import Settings

_FOR_THE_GENERATOR = ["rl_vllm_url", "rl_vllm_push", "rl_vllm_push_interval", "rl_vllm_weights_dir"]
# Plain linear layers. vLLM may read the weights of others without calling them, and so miss their adapters.
_ADAPTED_BY_VLLM = {f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")}
_COLDEST, _HOTTEST = 0.01, 2.0  # vLLM's range of temperatures, besides 0


def resolve_vllm(flags: Flags) -> Flags:
    """Before the algorithm is built, since this may switch off its correction."""
    generators, references = _urls(flags, "rl_vllm_url"), _urls(flags, "rl_reference_url")
    if shared := set(generators) & set(references):
        raise UserError(f"{shared.pop()} cannot hold both the policy and the reference; start a server for each")
    if references and flags.rl_offload_reference:
        raise UserError("--rl-offload-reference has nothing to offload with --rl-reference-url; remove one of them")
    timeout = [] if references or load(flags.rl_algorithm).kind.learns_from == "teacher" else ["rl_vllm_timeout"]
    if flags.rl_generator != "vllm":
        for name in _FOR_THE_GENERATOR:
            if name in flags.given:
                raise UserError(f"{flags.given[name]} needs --rl-generator vllm; add it")
        flags.no_effect(timeout, "without vLLM servers")
    elif not flags.generates:
        flags.no_effect(["rl_generator", *_FOR_THE_GENERATOR, *timeout], "when nothing is generated")
    else:
        _check_generator(flags)
        if not _fitting_modes(flags):
            return _without_generator_logprobs(flags)
    return flags


def servers_of(flags: Flags, tokenizer: PromptTokenizer, start: Start, settings: Settings) -> VllmSettings:
    assert start.huggingface is not None
    folder = settings.output_dir / "vllm_weights"
    if flags.rl_vllm_weights_dir:  # other runs may use it too
        folder = Path(flags.rl_vllm_weights_dir) / f"vllm_weights_{digest(str(settings.output_dir.resolve()))}"
    return VllmSettings(
        urls=_urls(flags, "rl_vllm_url"),
        model=start.huggingface,
        tokenizer=tokenizer,
        max_length=flags.inference_max_seq_length,
        logprobs_modes=_fitting_modes(flags),
        weights_dir=folder.absolute() if flags.rl_vllm_push == "folder" else None,
        push_interval=flags.rl_vllm_push_interval,
        timeout=flags.rl_vllm_timeout,
        returns_masks=training_sampling_of(flags).keeps_mask,
        wants_float32_head=flags.rl_fp32_logits and "rl_fp32_logits" in flags.given,
        lora=_lora_to_send_alone(flags),
        keeps_cache=_keeps_cache(flags, start.huggingface),
    )


def _keeps_cache(flags: Flags, model: HuggingFaceModel) -> bool:
    """Only on request, although that mode is Megatron's default: the servers need a flag for it."""
    name = "kv_cache_management_mode"
    if flags.typed.get(name) != "persist":
        if flags.typed.get(name) == "offload":
            flags.no_effect([name], "on vLLM as offload; pass persist or recompute")
        return False
    if model.family.vision_tower:
        flags.no_effect([name], "on vLLM with a vision tower, whose cache each push empties")
        return False
    return True


def _lora_to_send_alone(flags: Flags) -> Lora | None:
    if (lora := lora_of(flags.values)) is None:
        return None
    if others := [target for target in lora.targets if target not in _ADAPTED_BY_VLLM]:
        reason = f"adapters on {', '.join(others)} cannot be sent alone"
    elif flags.moe_router_enable_expert_bias and flags.moe_router_bias_update_rate:
        reason = "the routers' biases change too"
    elif flags.rl_vllm_push == "nccl":
        reason = "it reads adapters only from a folder; to send those alone, pass --rl-vllm-push folder"
    else:
        return lora
    flags.warn(f"vLLM gets merged weights, since {reason}")
    return None


def place_reference(flags: Flags, start: Start, settings: Settings, is_needed: bool) -> ReferenceSource | None:
    if not is_needed:
        flags.no_effect(["rl_reference_url", "rl_offload_reference"], "in a run that needs no reference")
        return None
    if urls := _urls(flags, "rl_reference_url"):
        _check_remote_reference(flags, settings.algorithm, settings.head.temperature)
        # A policy that replays routes cannot score tokens that it did not sample.
        is_the_policy = not (flags.rl_reference_model or start.resumes or flags.moe_enable_routing_replay)
        return RemoteSource(
            urls, flags.rl_reference_model, flags.inference_max_seq_length, flags.rl_vllm_timeout, is_the_policy
        )
    if flags.rl_lora_rank and not flags.rl_reference_model:
        flags.no_effect(["rl_offload_reference"], "with LoRA, whose reference is the policy without its adapters")
        return WithoutAdapters()
    model = models.resolve_reference(flags, start)
    if model.copies_policy:
        flags.warn("a random KL reference is not saved, so this run cannot continue once it has stopped")
    if flags.rl_offload_reference and not has_gpu():
        flags.warn("--rl-offload-reference saves nothing on a CPU, where all memory is the host's")
    return LocalSource(model, flags.rl_offload_reference)


def _check_remote_reference(flags: Flags, algorithm: Algorithm, temperature: float) -> None:
    if any(spec and spec.needs_reference for spec in algorithm.auxiliary_models.values()):
        flags.warn(
            "vLLM rounds otherwise than the trainer, so until the reward model has moved away from the reference, "
            "its log-ratios are noise and not 0"
        )
    has_sets = training_sampling_of(flags).keeps_mask or (flags.rl_keep_sampling_mask and flags.rl_replay_rollouts)
    has_kl = algorithm.needs_reference or algorithm.penalises_rewards
    if has_kl and has_sets:
        raise UserError(
            "vLLM scores given tokens over the whole vocabulary, and --rl-keep-sampling-mask needs the reference's "
            "log-probs within each token's set; remove it or --rl-reference-url"
        )
    if has_kl and temperature != 1:
        raise UserError(
            f"vLLM scores given tokens at temperature 1, and the KL term needs {temperature:g}; "
            "remove --rl-reference-url, or pass --rl-default-temperature 1"
        )


def _check_generator(flags: Flags) -> None:
    if not flags.rl_vllm_url:
        raise UserError("--rl-generator vllm has no server; pass --rl-vllm-url http://127.0.0.1:8000")
    if not flags.hf_model:
        raise UserError("vLLM takes weights under their Hugging Face names; add --hf-model with this architecture")
    if flags.moe_enable_routing_replay:
        raise UserError(
            "--moe-enable-routing-replay needs the routes of Megatron's engine; remove it or --rl-generator"
        )
    if (sampling := training_sampling_of(flags)).keeps_mask:
        if not sampling.top_k:
            raise UserError(
                "vLLM returns the sets of --rl-keep-sampling-mask only under top-k; add --rl-default-top-k, such as 512"
            )
        if not _fitting_modes(flags):
            raise UserError("vLLM's log-probs within a sampling set are after the temperature; remove raw_logprobs")
    _check_temperature("--rl-default-temperature", flags.rl_default_temperature)
    if flags.eval_iters != 0:
        _check_temperature("--rl-eval-temperature", flags.rl_eval_temperature)
    if flags.rl_vllm_push == "nccl":
        if not has_gpu():
            flags.require("rl_vllm_push", f"nccl {NO_GPU}; pass --rl-vllm-push folder")
        elif importlib.util.find_spec("vllm") is None:
            flags.require("rl_vllm_push", "nccl needs the vllm package; install this one with its vllm extra")
        flags.no_effect(["rl_vllm_weights_dir"], "with --rl-vllm-push nccl")


def _without_generator_logprobs(flags: Flags) -> Flags:
    corrects = flags.rl_inference_logprobs_is_correction or flags.rl_ratio_against == "generator" or flags.rl_correction
    flags.warn(
        "vLLM reports log-probs before temperature or after top-k and top-p, and the trainer's lie in between, so "
        f"none are recorded{' and the correction by them is switched off' if corrects else ''}; "
        "to have them, pass --rl-keep-sampling-mask, or sample at temperature 1, or without top-k and top-p"
    )
    if flags.rl_off_policy_mask is not None:
        flags.warn("without those log-probs, --rl-off-policy-mask sees only the drift within a rollout batch")
    if flags.rl_ratio_against == "generator":
        flags = flags.with_values(rl_ratio_against="old")
    flags = flags.with_values(rl_correction=None)
    return flags.with_values(rl_inference_logprobs_is_correction=False, rl_importance_sampling_mask=False)


def _check_temperature(flag: str, temperature: float) -> None:
    if temperature > _HOTTEST:
        raise UserError(f"vLLM refuses a temperature above {_HOTTEST:g}; lower {flag} {temperature:g}")
    if 0 < temperature < _COLDEST:
        raise UserError(
            f"vLLM would sample at {_COLDEST:g} in place of {flag} {temperature:g}; pass that, or 0 for greedy sampling"
        )


def _fitting_modes(flags: Flags) -> tuple[str, ...]:
    return fitting_modes(training_sampling_of(flags), logprob_temperature(flags))


def _urls(flags: Flags, name: str) -> tuple[str, ...]:
    return server_urls(flags[name] or (), f"--{name.replace('_', '-')}")


def server_urls(texts: Sequence[str], flag: str) -> tuple[str, ...]:
    """`flag` is how a message names them."""
    urls = []
    for text in texts:
        if not is_plain_url(text):
            raise UserError(f"each {flag} must be like http://127.0.0.1:8000, with no password or query")
        urls.append(str(httpx.URL(text)).rstrip("/").removesuffix("/v1"))
    if len(set(urls)) < len(urls):
        raise UserError(f"{flag} names a server twice; remove one")
    return tuple(urls)
