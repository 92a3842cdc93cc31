"""Tiny models, datasets and rollouts, made on the spot."""

import random
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from tests.launcher import write_lines

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 100  # Megatron pads it to 128
STOP, SECOND_STOP = 2, 3
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def make_tokenizer():
    """Its merges let a model sample two tokens whose text encodes as one. The pad token is the stop token."""
    characters = [*string.digits, *string.ascii_lowercase, *" +?:=.W"]
    merges = [(a, b) for a in "abcdefghij" for b in "klmnop"][: VOCAB - 4 - len(characters)]
    pieces = ["<unk>", "<s>", "</s>", "#", *characters, *(a + b for a, b in merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def make_model(folder, model_type="llama", seed=0, dtype=torch.float32, shard_size="1GB", **overrides):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.15,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": STOP,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings | overrides)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of 1 and biases of 0 would hide a wrong mapping
                parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [STOP, SECOND_STOP]
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_environment(folder):
    """The reward is the share of digits in the response, which a tiny model can learn."""
    rows = [{"prompt": f"What is {a} + {a * a}?" + " hi" * (a % 5), "answer": a + a * a} for a in range(28)]
    write_lines(folder / "train.jsonl", rows[:20])
    write_lines(folder / "eval.jsonl", rows[20:])
    (folder / "reward.py").write_text(
        "def digits(completions, **other):\n"
        "    return [sum(c.isdigit() for c in text) / max(len(text), 1) - 0.3 for text in completions]\n"
    )
    (folder / "env.yaml").write_text(
        "- agent_type: DatasetAgent\n"
        "  agent_args: {env_id: toy, dataset: train.jsonl, eval_dataset: eval.jsonl, rewards: [reward.py:digits]}\n"
    )
    return folder / "env.yaml"


def make_coin_environment(folder):
    """Half of all responses are right."""
    env = make_environment(folder)
    (folder / "reward.py").write_text(
        "def digits(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n"
    )
    return env


def awkward_rollouts(seed=0):
    """Four groups of four, holding the smallest inputs that have broken other trainers."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(4, VOCAB) for _ in range(count)]

    groups = [
        (tokens(6), [1, 9, 4, 13], [1.0, 0.0, 0.5, None]),  # one token beside many; one unscored
        (tokens(37), [1, 1, 1, 2], [0.0, 1.0, 0.0, 0.0]),  # a long prompt and next to no answer
        (tokens(1), [7, 3, 5, 8], [0.35] * 4),  # no advantage; a one-token prompt
        (tokens(11), [20, 17, 22, 19], [-1.0, 2.0, 0.25, 0.0]),  # too large for one small bin
    ]
    rollouts = [
        {
            "group": group,
            "prompt_tokens": prompt,
            "response_tokens": [*tokens(length - 1), STOP],
            "reward": reward,
            "logprobs": [rng.uniform(-6.5, -3.5) for _ in range(length)],
        }
        for group, (prompt, lengths, rewards) in enumerate(groups)
        for length, reward in zip(lengths, rewards, strict=True)
    ]
    rollouts[1]["loss_mask"] = [1, 1, 0, 0, 0, 1, 1, 0, 1]
    rollouts[10]["loss_mask"] = [0] * 5
    rollouts[13]["prompt_tokens"] = tokens(9)  # a member with a prompt of its own
    del rollouts[2]["logprobs"]
    return rollouts


def record(folder, *rollout_batches):
    for number, rollouts in enumerate(rollout_batches, 1):
        write_lines(folder / f"iter_{number:07d}.jsonl", rollouts)
    return folder
