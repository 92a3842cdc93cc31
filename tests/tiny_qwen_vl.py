"""Tiny Qwen3.5 and Qwen3-VL models with their processors, and what transformers makes of pictures with them."""

import json
import sys

import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_rl.device.patching import wrap
from tests import tiny
from tests.vllm_stand_in import StandIn

_SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, PAD, VIDEO = range(tiny.VOCAB, tiny.VOCAB + 4)
# Like the real ones, it reads a string or a list of parts.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}={% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a={% endif %}"
)
_ROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_interleaved": True}
_VL = {"rope_parameters": _ROPE | {"mrope_section": [5, 2, 1]}}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
KINDS = {
    "qwen3_5": _DELTA,
    "qwen3_5_moe": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_vl": _VL,
    "qwen3_vl_moe": _VL | _EXPERTS,
}
# As in a release. A token is 8 × 8 pixels, and an image has 4 to 12 of them.
IMAGE_PROCESSOR = {
    "size": {"shortest_edge": 256, "longest_edge": 768},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}


def make_model(folder, kind, is_transposed=True):
    """Three of Qwen3-VL's four layers get features, so that some lie on a second pipeline stage."""
    text = {"vocab_size": VIDEO + 1, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    text |= {"initializer_range": 0.15, **KINDS[kind]}
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 16, "patch_size": 4, "initializer_range": 0.15}
    vision |= {"deepstack_visual_indexes": [0, 1, 2] if "vl" in kind else []}
    ids = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": PAD, "video_token_id": VIDEO}
    tied = {"tie_word_embeddings": "moe" not in kind}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text | tied, vision_config=vision, **ids, **tied)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # at transformers' first rates, a state is gone within a token or two
                parameter.uniform_(-4, 0)
            elif parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [tiny.STOP, tiny.SECOND_STOP]
    model.save_pretrained(folder, save_original_format=False)
    if kind == "qwen3_vl_moe" and is_transposed:
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _SPECIAL})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))
    return folder


class Processor(transformers.Qwen3VLProcessor):
    """Transformers' own, without the part for videos, which needs torchvision."""

    def check_argument_for_proper_class(self, argument_name, argument):
        return type(argument)


def processor(folder):
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return Processor(images, tokenizer, None, chat_template=tokenizer.chat_template)


def logits(model, rollout):
    """For `oracle.logits`. The whole sequence goes in at once, with any placeholder that was sampled made plain."""
    seen, response = rollout["inputs"], torch.tensor([rollout["response_tokens"]])
    length = seen["input_ids"].shape[1]
    through_images = int(seen["mm_token_type_ids"][0].cumsum(0).argmax()) + 1  # a fork may leave the prompt after them
    assert seen["input_ids"][0, :through_images].tolist() == rollout["prompt_tokens"][:through_images]
    tokens = torch.cat([torch.tensor([rollout["prompt_tokens"]]), response], dim=1)
    kinds = torch.nn.functional.pad(seen["mm_token_type_ids"], (0, tokens.shape[1] - length))
    is_sampled = (tokens == PAD) & (kinds == 0)
    embedding, model.model.rope_deltas = model.get_input_embeddings(), None
    pictures = {name: seen[name] for name in ("pixel_values", "image_grid_thw") if name in seen}
    with embedding.register_forward_pre_hook(lambda module, args: (tokens,)):
        output = model(
            input_ids=tokens.masked_fill(is_sampled, 0), mm_token_type_ids=kinds, **pictures, use_cache=False
        )
    return output.logits[0, len(rollout["prompt_tokens"]) - 1 : -1]


def forbid_work_for_images():
    def forbidden(function):
        return lambda *args: sys.exit(f"a run on text called {function.__qualname__}")

    for name in ("put_in_use", "build"):
        wrap(f"megatron_rl.models.families.qwen_vision:QwenVision.{name}", forbidden)
    wrap("megatron_rl.generation.megatron.group_context:GroupContext._images_in_step", forbidden)


class Server(StandIn):
    """For prompts with images. As in vLLM, the placeholder between an image's two marks is repeated."""

    mark = "<|image_pad|>"

    def __init__(self, folder):
        super().__init__(folder)
        self._processor = processor(folder)
        self.starting = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.forget()

    def _complete(self, body, seen=None, with_masks=False):
        seen = seen and seen | {"mm_token_type_ids": (seen["input_ids"] == PAD).int()}
        return super()._complete(body, seen, with_masks)
