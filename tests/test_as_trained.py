"""A run trains the model that transformers sees, and its exports prompt and stop as it did."""

import json
import os
import shutil
import stat

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megatron_rl.models.export import as_trained, write_files
from megatron_rl.models.huggingface import open_model
from tests import tiny
from tests.launcher import command, train
from tests.test_episodes import assert_logprobs_are_transformers
from tests.test_layouts import PP2
from tests.test_model_folders import ADAPTERS, EMBEDDING, HEAD, add_adapter, logits

TEMPLATE = "{% for m in messages %}q:{{ m.content }} {% endfor %}a:"
CHAT = [{"role": "user", "content": "hi"}]
LIVE = "--lr 1e-2 --grpo-iterations 1 --grpo-prompts-per-step 4 --rl-max-new-tokens 6 --eval-iters 0"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rendered(folder, **options):
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False, **options)


@pytest.fixture
def source(tmp_path, model):
    """Its config says tied and its file has a head, its tokenizer's EOS is no stop token, and it has code."""
    folder = shutil.copytree(model, tmp_path / "source")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {HEAD: 0.2 * torch.randn_like(tensors[EMBEDDING])}, folder / "model.safetensors")
    edit_json(folder / "generation_config.json", eos_token_id=tiny.SECOND_STOP)
    edit_json(folder / "config.json", auto_map={"AutoModel": "modeling_own.Own"})
    files = {"modeling_own.py": b"from .helper import x\n", "helper.py": b"x = 1\n", "train.py": b""}
    write_files(files | {"additional_chat_templates/terse.jinja": b"!"}, folder)
    return folder


def set_umask():
    os.umask(0o022)


def test_a_head_of_its_own_a_template_and_stop_tokens_last_through_a_resume_and_both_exports(
    tmp_path, out, source, env
):
    arguments = {"dataset": str(env.parent / "train.jsonl"), "rewards": [f"{env.parent}/reward.py:digits"]}
    (own := tmp_path / "env.yaml").write_text(
        json.dumps([{"agent_type": "DatasetAgent", "agent_args": arguments | {"chat_template": TEMPLATE}}])
    )
    flags = (
        "--hf-model",
        source,
        "--langrl-env-config",
        own,
        LIVE,
        "--train-iters 2 --rl-export-hf-interval 1 --save-interval 1",
    )
    train(out, *flags, "--exit-interval 1", PP2, ranks=2)
    run = train(out, *flags, before=set_umask)
    assert_logprobs_are_transformers(run.rollouts(1), source)
    assert_logprobs_are_transformers(run.rollouts(2), out / "hf" / "iter_0000001")

    later = command(tmp_path / "later", "export", out, tmp_path / "later", before=set_umask).folder
    for export in (out / "hf" / "iter_0000002", later):
        assert rendered(export) == "q:hi a:"
        assert transformers.GenerationConfig.from_pretrained(export).eos_token_id == [tiny.SECOND_STOP, tiny.STOP]
        assert {path.name for path in export.glob("*.py")} == {"modeling_own.py", "helper.py"}
        assert {stat.S_IMODE(path.stat().st_mode) for path in export.iterdir()} == {0o644}
    assert torch.equal(logits(later), logits(out / "hf" / "iter_0000002"))


def test_lora_on_top_of_an_adapter_is_exported_merged(tmp_path, out, model, env):
    add_adapter(model, start := tmp_path / "adapter", ADAPTERS[0])
    flags = "--hf-model", start, "--langrl-env-config", env, LIVE, "--train-iters 2 --rl-export-hf-interval 1"
    run = train(out, *flags, "--rl-lora-rank 2")
    assert_logprobs_are_transformers(run.rollouts(1), start)
    assert_logprobs_are_transformers(run.rollouts(2), out / "hf" / "iter_0000001")


def test_further_templates_and_another_tokenizer(tmp_path, source):
    def exported(name, *settings):
        write_files(as_trained(open_model(str(source)), *settings, {tiny.STOP}), tmp_path / name)
        return tmp_path / name

    assert rendered(exported("kept", None, {"a": None}), chat_template="terse") == "!"
    several = exported("several", None, {"a": None, "b": TEMPLATE})
    assert (rendered(several), rendered(several, chat_template="b")) == (rendered(source), "q:hi a:")
    other = tiny.make_tokenizer()
    other.chat_template = "other"
    other.save_pretrained(tmp_path / "other")
    assert rendered(exported("replaced", str(tmp_path / "other"), {"a": None})) == "other"


def test_check_says_that_a_family_is_not_supported(tmp_path, source, env):
    edit_json(source / "config.json", model_type="gpt2")
    run = command(tmp_path / "check", "check", env, "--hf-model", source, check=False)
    assert run.statuses == [2] and "unsupported architecture 'gpt2'" in run.err and "gold" in run.out
