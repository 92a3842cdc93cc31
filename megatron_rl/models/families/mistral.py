"""Mistral: a Llama, perhaps with a sliding window in all of its layers or in some."""

from megatron_rl.models.families.llama import Llama


class Mistral(Llama):
    model_types = ("mistral", "ministral")
