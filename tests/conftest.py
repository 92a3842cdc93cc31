from pathlib import Path

import pytest
import transformers

from tests import tiny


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
def recorded(tmp_path_factory):
    return tiny.record(tmp_path_factory.mktemp("recorded"), *(tiny.awkward_rollouts(seed) for seed in range(4)))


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
