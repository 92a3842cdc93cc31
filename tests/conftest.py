import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from megatron_rl.device.cpu.native import library
from megatron_rl.rewards.scorer import Scorer
from megatron_rl.runtime.launch import never_collected, take_turns_on_the_cores
from tests import te_on_cpu, tiny
from tests.vllm_stand_in import StandIn

DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure(config):
    """Keep the tests' datasets out of the user's cache. The library reads this when it is imported."""
    cache = os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="megatron-rl-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    torch.set_num_threads(1)  # test processes share the cores, and threads that wait for one another spin
    take_turns_on_the_cores()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with never_collected():
        return (yield)


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the public data files are not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def bubblewrap():
    """Where it is installed, a failure to start fails the test."""
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")


@pytest.fixture(scope="module")
def scorer():
    with Scorer(2) as scorer:
        yield scorer


@pytest.fixture(scope="session")
def te():
    """The launcher, under the stand-in for Transformer Engine."""
    with contextlib.closing(te_on_cpu.Launcher()) as under_the_stand_in:
        yield under_the_stand_in


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """A reference with another depth and other weights."""
    return tiny.make_model(tmp_path_factory.mktemp("other"), seed=1, num_hidden_layers=8, initializer_range=0.08)


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    return tiny.make_environment(tmp_path_factory.mktemp("env"))


@pytest.fixture(scope="session")
def coin_env(tmp_path_factory):
    return tiny.make_coin_environment(tmp_path_factory.mktemp("coin"))


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    return tiny.record(tmp_path_factory.mktemp("recorded"), *(tiny.awkward_rollouts(seed) for seed in range(4)))


@pytest.fixture
def native():
    """Where the kernels should work, a failure to compile them fails the test."""
    if not (library.suits_this_machine() and shutil.which("c++")):
        pytest.skip("the C++ kernels need Linux, AVX2 and a compiler")
    assert library.lack() is None


@pytest.fixture(params=["C++", "PyTorch"])
def cpu_kernels(request, monkeypatch):
    if request.param == "C++":
        request.getfixturevalue("native")
    else:
        monkeypatch.setattr(library, "lack", lambda: "switched off")


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    """Of the C++ kernels."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def moe_model(tmp_path_factory):
    """Its first layer is dense, so a layer's number differs from its place among the expert layers."""
    return tiny.make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **tiny.EXPERTS, mlp_only_layers=[0])


@pytest.fixture(scope="session")
def smollm():
    """The folder of the one real model in the tests."""
    try:
        return Path(transformers.utils.cached_file(tiny.SMOLLM, "model.safetensors")).parent
    except OSError:
        pytest.skip(f"cannot download {tiny.SMOLLM}")


@pytest.fixture
def serve(model):
    """Starts stand-ins for vLLM, by default on `model`."""
    servers = []

    def serve(folder=model, **options):
        servers.append(StandIn(folder, **options))
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()
