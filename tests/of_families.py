"""Each family under parallel layouts, on vLLM's stand-in, and at its published size. `make test-families` runs it."""

import functools
import json
import os
import sys

import pytest
import torch
import transformers

from tests import test_architectures, tiny
from tests.families import FAMILIES, folder_of
from tests.launcher import train
from tests.published import PUBLISHED, config_of
from tests.test_architectures import LIVE, SMALL_VOCABULARY, assert_true_gradients
from tests.test_examples import architecture_only
from tests.test_families import UNCHANGED
from tests.test_hybrid import assert_sampler_agrees
from tests.test_layouts import CP2, EP2, OVERLAP, PP2, RECOMPUTE, SP, TP2, VIRTUAL

forked, long_env = test_architectures.forked, test_architectures.long_env


def layouts_of(family):
    """Two runs that between them have each kind of parallelism. Experts bring sequence parallelism with them."""
    experts = EP2 if any("expert" in key for key in FAMILIES[family][1]) else SP
    return [
        pytest.param(family, f"{TP2} {CP2} --recompute-granularity selective", id=f"{family}: TP CP"),
        pytest.param(family, f"{VIRTUAL} {experts} {OVERLAP} {RECOMPUTE} --seq-length 64", id=f"{family}: PP"),
    ]


ACROSS = f"{TP2} {EP2} --expert-tensor-parallel-size 1"  # tensor-parallel ranks then hold different experts
LAYOUTS = [each for family in FAMILIES for each in layouts_of(family)]
LAYOUTS += [pytest.param(family, ACROSS, id=f"{family}: TP EP") for family in ("qwen3_5_moe", "gpt_oss", "deepseek_v3")]


@pytest.mark.parametrize(("family", "layout"), LAYOUTS)
def test_gradients_under_layouts(out, forked, family, layout):
    assert_true_gradients(out, family, forked, layout, SMALL_VOCABULARY, ranks=4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (
            "qwen3_next",
            f"{TP2} --rl-inference-tensor-model-parallel-size 1 --rl-inference-expert-model-parallel-size 2",
        ),
        ("qwen3_5_moe", f"{TP2} --moe-enable-routing-replay"),
        ("gpt_oss", f"{EP2} --rl-inference-tensor-model-parallel-size 2"),
        ("gemma3", f"{SP} --rl-inference-tensor-model-parallel-size 1 --rl-inference-pipeline-model-parallel-size 2"),
        (
            "deepseek_v3",
            f"{PP2} --rl-inference-tensor-model-parallel-size 2 --rl-inference-pipeline-model-parallel-size 1",
        ),
        ("glm4_moe_lite", f"{PP2} --enable-chunked-prefill --inference-dynamic-batching-max-tokens 40"),
        ("glm4_moe", TP2),
    ],
)
def test_the_engine_under_layouts(out, long_env, family, layout):
    flags = "--hf-model", folder_of(family), "--langrl-env-config", long_env, LIVE, SMALL_VOCABULARY
    assert_sampler_agrees(train(out, *flags, layout, ranks=2), folder_of(family))


def test_vllm_gets_experts_stacked_as_in_the_files(out, long_env, serve):
    flags = "--hf-model", folder_of("gpt_oss"), "--langrl-env-config", long_env, LIVE, EP2
    run = train(out, *flags, "--rl-generator vllm --rl-vllm-url", serve(folder_of("gpt_oss")).url, ranks=2)
    assert_sampler_agrees(run, folder_of("gpt_oss"))


class OnMeta(torch.overrides.TorchFunctionMode):
    """Unlike `torch.device("meta")`, it also holds where Megatron names a device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func.__name__ in ("empty", "zeros") else {}))


def build_on_meta(result):
    """In place of loading the weights, lists each tensor that would be read, with the shape that it must have."""
    from megatron.core.models.gpt import GPTModel

    from megatron_rl.config import models
    from megatron_rl.models import weights

    def list_tensors(model, chunks):
        shapes = {}
        for name, tensor in (*chunks[0].named_parameters(), *weights._router_biases(chunks[0])):
            assert tensor.is_meta or tensor.ndim == 1, name
            parts = weights.join(model, weights.source_of(model, chunks[0], name), [tensor.detach()])
            shapes |= {name: part.shape for name, part in parts}
        result.write_text(json.dumps(shapes))
        sys.stdout.flush()
        os._exit(0)

    def on_meta(*args, build=GPTModel.__init__, **kwargs):
        with OnMeta():
            build(*args, **kwargs)

    GPTModel.__init__, models.load_weights = on_meta, list_tensors


def one_by_one(state, model_type):
    """Transformers' shapes, with its stacked experts taken apart."""
    for name, tensor in state.items():
        stem, _, last = name.rpartition(".")
        if not stem.endswith(".experts"):
            yield name, list(tensor.shape)
            continue
        experts, *shape = tensor.shape
        outputs, *inputs = reversed(shape) if model_type == "gpt_oss" else shape
        modules = ["gate_proj", "up_proj"] if last.startswith("gate_up") else ["down_proj"]
        for expert, module in ((expert, module) for expert in range(experts) for module in modules):
            yield f"{stem}.{expert}.{module}.{'weight' if inputs else 'bias'}", [outputs // len(modules), *inputs]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_size_builds_and_every_tensor_has_its_place(out, tmp_path, name):
    config = config_of(name)
    model = architecture_only(tmp_path / "model", config.to_dict())
    files = tiny.record(tmp_path / "files", tiny.awkward_rollouts())
    listing = functools.partial(build_on_meta, tmp_path / "shapes.json")
    train(out, "--hf-model", model, "--rl-replay-rollouts", files, UNCHANGED, "--bf16", before=listing)

    is_wrapped = hasattr(config, "text_config")
    with torch.device("meta"):
        theirs = getattr(transformers, "AutoModelForImageTextToText" if is_wrapped else "AutoModelForCausalLM")
        state = theirs.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    # The tower goes into an export as it is.
    state = {
        name: each for name, each in state.items() if not is_wrapped or "language_model" in name or "lm_head" in name
    }
    assert json.loads((tmp_path / "shapes.json").read_text()) == dict(one_by_one(state, config.model_type))
    assert round(sum(each.numel() for each in state.values()) / 1e9) == PUBLISHED[name][0]
