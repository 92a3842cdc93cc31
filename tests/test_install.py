"""The package, installed away from the checkout, runs the command."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.launcher import command, read_lines

ROOT = Path(__file__).parent.parent


def sh(*words, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def files_in(folder):
    """Each one's content, and whether it is executable."""
    files = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder): (path.read_bytes(), os.access(path, os.X_OK)) for path in files}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_trains(tmp_path, model, env, source):
    uv, copy = (sys.executable, "-m", "uv"), tmp_path / "copy"
    for name in ("megatron_rl", "examples", "launch"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.jsonl", "pictures"))
    shipped = {name: files_in(copy / name) for name in ("examples", "launch")}
    (copy / "examples" / "quickstart" / "sums.jsonl").write_text("what an example has written")
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "train_rl.py", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":  # by way of the source distribution
        sh(*uv, "build", "--no-build-isolation", "--python", sys.executable, "-o", tmp_path, cwd=copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        sh("git", "init", cwd=copy)
        sh("git", "add", ".", cwd=copy)
        sh("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "copy", cwd=copy)
        requirement = f"git+{copy.as_uri()}"

    # The new environment borrows this one's dependencies, as a plain folder: its editable install stays behind.
    venv = tmp_path / "venv"
    sh(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin" / "python"
    sh(*uv, "pip", "install", "--no-deps", "--no-build-isolation", "--python", python, requirement, cwd=tmp_path)
    shutil.rmtree(copy)
    assert str(site) in sh(python, "-c", "import megatron_rl; print(megatron_rl.__file__)", cwd=tmp_path).stdout

    kernels = Path("megatron_rl", "device", "cpu", "native")
    assert {each.name for each in (ROOT / kernels).glob("*.*")} == {each.name for each in (site / kernels).glob("*.*")}

    sh(venv / "bin" / "megatron-rl", "examples", "mine", cwd=tmp_path)
    assert {name: files_in(tmp_path / "mine" / name) for name in shipped} == shipped

    flags = "--train-iters", 1, "--lr", 1e-3, "--rl-max-new-tokens", 4, "--rl-output-dir", "run"
    result = sh(
        venv / "bin" / "megatron-rl", "train", "--hf-model", model, "--langrl-env-config", env, *flags, cwd=tmp_path
    )
    assert [line["iteration"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")] == [0, 1]
    assert result.stderr == "" and len(result.stdout.splitlines()) == 9, "import warnings belong in the log"
    sh(venv / "bin" / "megatron-rl", "report", "run", cwd=tmp_path)
    assert "function chart(" in (tmp_path / "report.html").read_text("utf-8")


def test_writing_the_examples_replaces_no_edited_file_unless_told_to(out, tmp_path):
    command(out, "examples mine")
    command(out, "examples mine")
    edited, deleted = tmp_path / "mine/launch/train.sbatch", tmp_path / "mine/examples/qwen3-8b.sh"
    edited.write_text("my own")
    deleted.unlink()
    refused = command(out, "examples mine", check=False)
    assert refused.statuses == [2] and "train.sbatch differs" in refused.err
    assert edited.read_text() == "my own" and not deleted.exists()
    command(out, "examples mine --force")
    assert edited.read_bytes() == (ROOT / "launch/train.sbatch").read_bytes() and deleted.exists()


def test_importing_changes_nothing_and_a_lost_patch_target_is_loud():
    import torch

    from megatron_rl.device import install, patching

    assert install.install.cache_info().currsize == 0 and type(torch.empty).__name__ == "builtin_function_or_method"
    with pytest.raises(RuntimeError, match=r"torch\.cuda:no_such_thing"):
        patching.replace("torch.cuda:no_such_thing", None)
