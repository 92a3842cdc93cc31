"""What is loaded from a folder, against what transformers loads from it; tokenizers; and a Hub that is down."""

import argparse
import hashlib
import json
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_rl.errors import Outage, UserError
from megatron_rl.models import model_files
from megatron_rl.models.export import write_export
from megatron_rl.models.huggingface import open_model
from megatron_rl.runtime.command import load_tokenizer
from megatron_rl.storage.state import Identity
from tests import tiny
from tests.test_prompts import make_tokenizer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FAMILIES = {"llama": {}, "qwen2": {}, "qwen3_moe": tiny.EXPERTS}
ADAPTERS = [
    {"target_modules": ["q_proj", "v_proj"]},
    {"target_modules": ["k_proj", "o_proj"], "use_rslora": True, "rank_pattern": {"o_proj": 2}},
    {"target_modules": ["q_proj", "k_proj"], "alpha_pattern": {r"1\.self_attn\.k_proj": 3}},
    {"target_modules": ["embed_tokens", "q_proj"]},
]


def logits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
        torch.arange(9, 30)[None]
    ).logits


def write_weights(folder, tensors, form):
    stem, save = ("pytorch_model.bin", torch.save) if "bin" in form else ("model.safetensors", save_file)
    if "shards" not in form:
        return save(tensors, folder / stem)
    files = {name: stem.replace(".", f"-0000{1 + n % 2}-of-00002.") for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / f"{stem}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def add_adapter(base, folder, options):
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(r=4, **options)
    )
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def random_folder(root, seed):
    rng = random.Random(seed)
    family, is_tied = rng.choice([*FAMILIES]), rng.random() < 0.7
    folder = tiny.make_model(
        root / "base", family, seed, num_hidden_layers=2, tie_word_embeddings=is_tied, **FAMILIES[family]
    )
    tensors = load_file(folder / "model.safetensors")
    if rng.random() < 0.3:  # under its modules' own names, with the experts stacked
        state = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        tensors = {name: tensor.clone() for name, tensor in state.items() if name != HEAD or not is_tied}
    (folder / "model.safetensors").unlink()
    match rng.choice(["as saved", "own head", "equal head", "head alone", "base model"]) if is_tied else None:
        case "own head":
            tensors[HEAD] = torch.randn_like(tensors[EMBEDDING])
        case "equal head":
            tensors[HEAD] = tensors[EMBEDDING].clone()
        case "head alone":
            tensors[HEAD] = tensors.pop(EMBEDDING)
        case "base model":
            tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    for form in rng.sample(["single", "shards", "bin", "bin shards"], rng.choice([1, 1, 2, 3])):
        write_weights(
            folder,
            {name: tensor * rng.uniform(0.5, 1.5) if "norm" in name else tensor for name, tensor in tensors.items()},
            form,
        )
    if (place := rng.choice([None, folder, root / "adapter"])) is not None:
        add_adapter(folder, place, rng.choice(ADAPTERS))
    return place or folder


@pytest.mark.parametrize("seed", range(60))
def test_a_folder_gives_the_model_that_transformers_loads_from_it(tmp_path, seed):
    folder = random_folder(tmp_path, seed)
    model = open_model(str(folder))
    write_export(
        model, ((name, model.tensor(name)) for name in model.tensor_names()), tmp_path / "plain", torch.float32
    )
    exported = load_file(tmp_path / "plain" / "model.safetensors")
    assert (HEAD in exported) == model.flags["untie_embeddings_and_output_weights"]
    torch.testing.assert_close(logits(tmp_path / "plain"), logits(folder), atol=1e-4, rtol=0)
    assert load_tokenizer(str(folder)).encode("hi5", rendered=False) == tiny.make_tokenizer().encode("hi5")


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}])
def test_dora_and_whole_modules_are_applied_as_by_peft(tmp_path, model, options):
    """transformers by itself leaves DoRA's trained magnitudes out, and its older releases the whole modules."""
    add_adapter(model, tmp_path, {"target_modules": ["q_proj", "up_proj"], **options})
    merged = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(model), tmp_path)
    ours, expected = open_model(str(tmp_path)), merged.merge_and_unload().state_dict()
    torch.testing.assert_close({name: ours.tensor(name) for name in expected}, dict(expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "is of type IA3"),
        ({"init_lora_weights": "pissa"}, "was initialised with pissa"),
        ({"layer_replication": [[0, 2]]}, "sets layer_replication"),
        ({"base_model_name_or_path": "/no/such"}, "an adapter for another model, and model /no/such not found"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, model, change, message):
    add_adapter(model, tmp_path, ADAPTERS[0])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        open_model(str(tmp_path))


def test_a_run_that_an_earlier_release_began_keeps_its_model(tmp_path, model):
    folder, before = shutil.copytree(model, tmp_path / "m"), open_model(str(model))
    add_adapter(folder, folder, ADAPTERS[3])
    now = open_model(str(folder))

    def run_of(model):
        return Identity(dict(model.flags), {"starting model": model.fingerprint()}, {}, {}, None)

    assert now.fingerprint() != before.fingerprint() and now.read_as_before(run_of(now)) is None
    assert "read without its adapter and without its own lm_head" in now.read_as_before(run_of(before))
    assert now.flags == before.flags and torch.equal(now.tensor(EMBEDDING), before.tensor(EMBEDDING))


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path, model):
    own, _ = make_tokenizer()
    own.save_pretrained(tmp_path)
    shutil.copy(model / "config.json", tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    assert load_tokenizer(str(tmp_path)).encode("a b c", rendered=True) == own.encode("a b c", add_special_tokens=False)

    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pre_tokenizer": {"type": "Whitespace"}}))
    with pytest.raises(UserError, match="turns 'one and 2 is 3' into 'oneand2is3'"):
        load_tokenizer(str(tmp_path))


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        path = self.server.folder / name
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(503 if name == self.server.failing else 200 if content else 404)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        for header, value in (headers | ({} if content else {"X-Error-Code": "EntryNotFound"})).items():
            self.send_header(header, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(tmp_path, model, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failing, address = model, None, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.utils._http, "time", argparse.Namespace(sleep=lambda seconds: None))
        yield server
        server.shutdown()
    model_files._download.cache_clear()


def test_a_repository_with_merged_weights_and_their_adapter(hub, tmp_path, model):
    hub.folder = tiny.make_model(tmp_path / "merged", seed=1)
    add_adapter(model, hub.folder, ADAPTERS[0])
    assert torch.equal(open_model("me/tiny").tensor(EMBEDDING), open_model(str(model)).tensor(EMBEDDING))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "chat_template.jinja", "model.safetensors"])
def test_an_outage_of_the_hub_is_neither_an_absent_file_nor_a_mistake(hub, file):
    hub.failing = file
    with pytest.raises(Outage, match=rf"cannot fetch {file} of me/tiny .*answered 503"):
        open_model("me/tiny")
    hub.failing = None
    assert open_model("me/tiny").stop_tokens == {tiny.STOP, tiny.SECOND_STOP}
    for hub.failing in (file, "adapter_config.json"):  # the cache has the one, and remembers that the other is absent
        model_files._download.cache_clear()
        assert open_model("me/tiny").stop_tokens == {tiny.STOP, tiny.SECOND_STOP}
