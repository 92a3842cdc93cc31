"""What the package relies on in Megatron and torch is still there, and only `device/` patches them."""

import ast
import json
import pkgutil
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests import launcher
from tests import megatron_contract as contract

ENGINE = "megatron.core.inference.engines.dynamic_engine:DynamicInferenceEngine"
CONTEXT = "megatron.core.inference.contexts.dynamic_context:DynamicInferenceContext"
GPU_ONLY = "megatron.core.models.common.language_module.language_module:lm_head_can_emit"


@pytest.fixture(scope="module")
def run():
    """Calls a function in another process, since those that patch also change torch's settings."""
    with ProcessPoolExecutor(1, launcher._CONTEXT) as pool:
        yield lambda *call: pool.submit(*call).result()


def test_every_patch_and_override_fits_what_is_installed(run):
    assert not (found := run(contract.breaches)), "\n".join(found)
    assert run(contract.changes) == [], "check our code against these, and then run: python -m tests.megatron_contract"


def test_the_record_is_whole(run):
    recorded = json.loads(contract.RECORD.read_text())
    assert run(contract.signatures).keys() == recorded.keys(), "run: python -m tests.megatron_contract"
    assert GPU_ONLY in recorded


def with_planted_change(target, parameters):
    """What the two checks find once Megatron's name is renamed, or has these parameters."""
    contract.patches(), contract.subclasses()
    module, _, path = target.partition(":")
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    if isinstance(owner, type):
        owner = next(base for base in owner.__mro__ if name in vars(base))
    with pytest.MonkeyPatch.context() as patch:
        if parameters is None:
            patch.setattr(owner, f"{name}_renamed", getattr(owner, name), raising=False)
            patch.delattr(owner, name)
        else:
            patch.setattr(owner, name, eval(f"lambda {parameters}: None", {"__name__": module}))
        return contract.breaches(), contract.changes()


@pytest.mark.parametrize(
    ("target", "parameters", "needs_the_record"),
    [
        (GPU_ONLY, None, False),
        ("megatron.core.optimizer_param_scheduler:OptimizerParamScheduler.load_state_dict", None, False),
        (f"{ENGINE}._finalize_request", None, False),
        (f"{CONTEXT}._initialize_mha_value_pages", None, False),  # which our override does not call
        (f"{CONTEXT}.TOKEN_ROUNDER", None, False),
        (f"{ENGINE}._finalize_request", "self, entry, reason", False),
        (f"{CONTEXT}.check_availability", "self, req", False),
        ("megatron.core.tensor_parallel.layers:_linear_forward", "input, weight, bias", False),
        ("megatron.training.training:initialize_megatron", "allow_no_cuda=False", False),
        (f"{CONTEXT}.check_availability", "self, prefill_chunk_length, req=None", True),
    ],
)
def test_a_planted_change_is_found(run, target, parameters, needs_the_record):
    breaches, changes = run(with_planted_change, target, parameters)
    name = re.split("[:.]", target)[-1]
    assert changes and all(name in line for line in breaches + changes)
    assert breaches or needs_the_record


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name.partition(".")[0], each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)


def root_of(node):
    """The name that an expression such as `vars(a.b)["c"]` starts from. None if another call comes between."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        if isinstance(node, ast.Call):
            node = node.args[0] if ast.unparse(node.func) == "vars" and node.args else None
        else:
            node = node.value
    return getattr(node, "id", None)


def patching_in(tree):
    """Imports of the means to patch, and assignments to Megatron's or torch's names or to their objects' methods."""
    imported = list(imported_modules(tree))
    found = [path for _, path in imported if re.match(r"megatron_rl\.device\.patching|(unittest\.)?mock\b", path)]
    theirs = {name for name, path in imported if re.match(r"(megatron|torch|transformer_engine)\b", path)}
    methods = {"step", *(name for name, value in vars(torch.nn.Module).items() if callable(value))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            is_a_method = getattr(node, "attr", None) in methods and ast.unparse(node.value) != "self"
            if root_of(node) in theirs or is_a_method:
                found.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            owner, name, *_ = node.args
            if root_of(owner) in theirs or getattr(name, "value", None) in methods:
                found.append(ast.unparse(node))
    return found


def test_only_the_device_package_patches():
    outside = {name: tree for name, tree in contract.sources().items() if not name.startswith("megatron_rl.device")}
    assert {name: found for name, tree in outside.items() if (found := patching_in(tree))} == {}


@pytest.mark.parametrize(
    "code",
    [
        "from megatron_rl.device.patching import wrap",
        "from megatron_rl.device import patching",
        "from unittest import mock",
        "import torch; torch.cuda.synchronize = print",
        "from megatron.training import training as loop; loop.save_checkpoint = print",
        "from megatron.core.transformer import MLP; setattr(MLP, name, print)",
        "from megatron.core import utils; vars(utils)['unwrap_model'] = print",
        "model.decoder.forward = print",
    ],
)
def test_each_way_to_patch_is_seen(code):
    assert patching_in(ast.parse(code))


def test_only_the_cpus_back_end_knows_of_its_kernels():
    signs = re.compile(r"C\+\+|\.native\b|import native\b|CPU_KERNELS|dense_layer|DenseLayer")
    own = contract.PACKAGE / "device" / "cpu"
    paths = (path for path in contract.PACKAGE.rglob("*.py") if own not in path.parents and path.stem != "_moved")
    assert [str(path) for path in paths if signs.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        (r"megatron_rl\.(?!device)", r"megatron_rl\.device\.cpu\.(?!memory)"),
        (r"megatron_rl\.models\.(attention|logprobs|spec)", r"megatron_rl\.device\.(cpu|gpu|machine)"),
    ],
)
def test_kernels_are_reached_through_the_back_end(package, forbidden):
    trees = {name: tree for name, tree in contract.sources().items() if re.match(package, name)}
    imports = ((name, path) for name, tree in trees.items() for _, path in imported_modules(tree))
    assert trees and [(name, path) for name, path in imports if re.match(forbidden, path)] == []
