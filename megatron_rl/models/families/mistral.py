"""Mistral: a Llama, for sequences that fit inside its sliding window."""

from megatron_rl.models.families.llama import Llama


class Mistral(Llama):
    model_types = ("mistral",)
