"""Compiling the CPU's kernels, keeping them, and doing without."""

import functools

import pytest
import torch

from megatron_rl.device.cpu import matmul
from megatron_rl.device.cpu.native import library
from tests.launcher import command, train


def forget():
    library.lack.cache_clear()
    library._load.cache_clear()


@pytest.fixture
def cache(native, monkeypatch, tmp_path):
    """An empty cache, in a process that has loaded nothing, and a source that compiles quickly."""
    (tmp_path / "one.cpp").write_text('extern "C" int one() { return 1; }')
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache" / "megatron_rl"
    forget()


def test_each_version_is_compiled_once(cache, monkeypatch, tmp_path):
    assert library.lack() is None and len(list(cache.iterdir())) == 1
    forget()
    monkeypatch.setenv("CXX", "false")
    assert library.lack() is None and library._load().one() == 1
    forget()
    (tmp_path / "one.cpp").write_text('extern "C" int one() { return 2; }')
    assert library.lack() == "false failed: status 1"


def test_a_damaged_file_is_compiled_again(cache, monkeypatch, tmp_path):
    library.lack()
    (built,) = cache.iterdir()
    damaged = tmp_path / "other" / "megatron_rl" / built.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    forget()
    assert library._load().one() == 1 and damaged.stat().st_size == built.stat().st_size


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.parent.write_text("a file")
    assert library.lack() is None and library._load().one() == 1


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "no-such-compiler"),
        ("CXX", "c++ -fnonsense", "nonsense"),
        (library.SWITCH, "0", "is 0"),
    ],
)
def test_without_the_kernels_pytorch_computes(cache, monkeypatch, name, value, reason):
    monkeypatch.setenv(name, value)
    assert reason in library.lack() and "\n" not in library.lack()
    assert matmul.matmul(torch.ones(2, 3), torch.ones(3, 1)).tolist() == [[3], [3]]


def without_a_compiler(folder):
    import os

    os.environ.update(CXX="no-such-compiler", XDG_CACHE_HOME=str(folder))


def test_a_run_says_when_it_has_no_kernels_and_doctor_says_why(native, tmp_path, model, env):
    flags, before = (
        ("--hf-model", model, "--langrl-env-config", env, "--rl-dry-run 1"),
        functools.partial(without_a_compiler, tmp_path),
    )
    flags += ("--train-iters 1 --lr 1e-3",)
    assert "C++" not in train(tmp_path / "with", *flags).out
    assert "without the C++ kernels" in train(tmp_path / "without", *flags, before=before).out
    assert "no-such-compiler" in command(tmp_path / "doctor", "doctor", before=before).out
