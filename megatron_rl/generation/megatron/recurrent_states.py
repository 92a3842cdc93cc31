"""The engine's states for gated delta layers: their shapes, and the copy from which a group's responses start."""

from dataclasses import dataclass, field

import torch
from megatron.core.inference.config import MambaInferenceStateConfig
from megatron.core.inference.contexts.dynamic_context import DynamicInferenceContext
from megatron.core.models.gpt import GPTModel
from megatron.training.config.inference_config import InferenceSetupConfig

from megatron_rl.device.machine import current_device
from megatron_rl.models.delta_net import DeltaNet
from megatron_rl.models.recurrent import State


def state_config(model: GPTModel, setup: InferenceSetupConfig) -> MambaInferenceStateConfig:
    """Megatron finds recurrent layers only in a `HybridModel`."""
    config, layers, kinds = model.config, model.decoder.layers, []
    for place, layer in enumerate(layers):
        kinds.append("G" if isinstance(layer.self_attention, DeltaNet) else "*")
        layer.self_attention.pp_layer_offset = layer.layer_number - 1 - place
    # The engine needs both kinds in every pipeline stage. One that is added here has a cache that nothing reads.
    kinds += [kind for kind in "G*" if kind not in kinds]
    ranks = model.pg_collection.tp.size()
    heads, key, value = config.linear_num_value_heads // ranks, config.linear_key_head_dim, config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads // ranks * key + heads * value
    return MambaInferenceStateConfig(
        layer_type_list=kinds,
        conv_states_shape=(channels, config.linear_conv_kernel_dim),
        ssm_states_shape=(heads, key, value),
        conv_states_dtype=setup.mamba_inference_conv_states_dtype,
        ssm_states_dtype=setup.mamba_inference_ssm_states_dtype,
        mamba_chunk_size=setup.inference_dynamic_batching_block_size,  # a state can be kept after any block
    )


@dataclass
class PromptState:
    """A group's state after its prompt, for as long as some of its requests have not begun."""

    waiting: set[int] = field(default_factory=set)
    copy: State | None = None


class PromptStates:
    def __init__(self, most_tokens: int) -> None:
        self.repeats = torch.zeros(most_tokens, dtype=torch.bool, device=current_device())
        """For each of this step's prompt tokens, whether its request's state holds it already. A response that starts
        from its prompt's state reads the last token again, for its logits."""
        self._has_repeats = False
        self._being_read: list[tuple[PromptState, int]] = []

    def keep_after_this_step(self, prompt: PromptState, slot: int) -> None:
        if prompt.waiting and prompt.copy is None:
            self._being_read.append((prompt, slot))

    def after_forward_pass(self, context: DynamicInferenceContext) -> None:
        for prompt, slot in self._being_read:
            if prompt.waiting:
                # The last token will be read again, so the convolution's window steps back by one.
                window = context.mamba_conv_states[:, slot].roll(1, dims=-1)
                prompt.copy = State(window, context.mamba_ssm_states[:, slot].clone())
        self._being_read.clear()
        if self._has_repeats:
            self.repeats.zero_()
            self._has_repeats = False

    def start(self, context: DynamicInferenceContext, prompt: PromptState, row: int, token: int) -> None:
        """Give the request in this row the prompt's state. `token` counts among the step's prompt tokens."""
        assert prompt.copy is not None
        metadata = context.mamba_metadata
        metadata.request_to_mamba_state_idx[row] = slot = int(metadata.allocate_slot())
        context.mamba_conv_states[:, slot].copy_(prompt.copy.window)
        context.mamba_ssm_states[:, slot].copy_(prompt.copy.memory)
        self.repeats[token].fill_(True)
        self._has_repeats = True
