"""A tiny SmolVLM and pictures for it, made on the spot, and what transformers makes of them."""

import base64
import io

import numpy as np
import PIL.Image
import torch
import transformers

from tests import tiny
from tests.launcher import write_lines
from tests.vllm_stand_in import logits_with_images

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_GRID = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_GRID]
PLACEHOLDER, VOCAB = tiny.VOCAB, tiny.VOCAB + len(_SPECIAL)
# Like the real one, it reads only lists of parts. The tokenizer keeps another.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}={% for p in m.content %}"
    "{% if p.type == 'image' %}<image>{% else %}{{ p.text }}{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a={% endif %}"
)


def make_model(folder, model_type="idefics3", seed=0, tied=False, **text_overrides):
    """A tile is 16 pixels and 4 tokens, and an image up to 2 × 2 tiles."""
    text = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "pad_token_id": 2}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
    text |= {"max_position_embeddings": 256, "tie_word_embeddings": tied, **text_overrides}
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
    whole = {"image_token_id": PLACEHOLDER, "scale_factor": 2, "tie_word_embeddings": tied, "pad_token_id": 2}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **whole)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [tiny.STOP, tiny.SECOND_STOP]
    model.save_pretrained(folder)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _SPECIAL})
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def picture(seed, size=(30, 30)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize(size)


def file_of(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def make_environment(folder):
    """Most rows have the same tokens and another picture. One has two pictures, and one has none."""
    env, rows = tiny.make_coin_environment(folder), []
    for row in range(8):
        pictures = {2: [picture(2, (40, 12)), picture(20)], 3: []}.get(row, [picture(row)])
        names = [f"{row}-{number}.png" for number in range(len(pictures))]
        for name, each in zip(names, pictures, strict=True):
            each.save(folder / name)
        rows.append({"prompt": "a <image> b <image> c" if row == 2 else "What is it?", "images": names})
    write_lines(folder / "train.jsonl", rows[:6])
    write_lines(folder / "eval.jsonl", rows[6:])
    return env


def processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder, backend="pil")


def inputs(processor, parts, pictures, **options):
    """`parts` are the user's texts, with None for each picture."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=pictures or None, add_special_tokens=False, return_tensors="pt", **options)


def with_inputs(rollouts, processor, **options):
    """Each recorded rollout with the processor's own reading of its prompt and its recorded pictures."""
    files = {each["sha256"]: each["base64"] for r in rollouts for each in r.get("images", ()) if "base64" in each}
    for rollout in rollouts:
        own = [PIL.Image.open(io.BytesIO(base64.b64decode(files[i["sha256"]]))) for i in rollout.get("images", ())]
        parts = [part for text in rollout["prompt"].split("<image>") for part in (None, text) if part != ""][1:]
        yield rollout | {"inputs": inputs(processor, parts, own, **options)}


def load(folder):
    """For `oracle.load`."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    model.get_input_embeddings().padding_idx = None
    return model


def logits(model, rollout):
    """For `oracle.logits`."""
    tokens = rollout["prompt_tokens"] + rollout["response_tokens"]
    return logits_with_images(model, rollout["inputs"], tokens)[len(rollout["prompt_tokens"]) - 1 : -1]
