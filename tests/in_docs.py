"""The README and the docs: their commands run, and what they name exists. The name keeps this out of `make test`."""

import argparse
import contextlib
import json
import re
import shutil
import subprocess

import datasets
import pytest
import yaml

from megatron_rl.config.file import add_opposites
from megatron_rl.config.options import add_flags
from tests import flags_page, tiny, tiny_vlm
from tests.launcher import write_lines
from tests.manual import ROOT, SHELLS, blocks, install_commands, prose, run_shell
from tests.test_examples import EXPERTS, QWEN3, QWEN3_8B, QWEN3_30B, architecture_only

README, FIRST_RUN = ROOT / "README.md", ROOT / "docs" / "first-run.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# A shell block with a line that begins like one of these is only checked: by shellcheck, and by running it with a dry
# run in place of training, and `make --dry-run` in place of make. Any other block runs.
NOT_RUN = {
    "pip install .": "it would change this environment; tests/test_install.py installs the package",
    "make test ": "it is the rest of the tests",
    "make test-gpu": "it needs a GPU",
    "make bench": "benchmarks take long, and need real models",
    "sbatch ": "it needs GPUs and SLURM; `make test-slurm` runs the batch scripts",
    "torchrun --nproc-per-node 8": "the recipe needs GPUs",
    "vllm serve": "it needs GPUs and vLLM; `make test-vllm` runs a real server",
    "docker build": "it needs NVIDIA's image",
}
OTHER_PROGRAMS_FLAGS = {
    "SLURM": """--nodes --ntasks-per-node --gpus-per-node --time --signal --batch --cpus-per-task --mem --mem-per-cpu
        --mem-per-gpu""",
    "torchrun": "--nproc-per-node --no-python",
    "vLLM": """--host --port --logprobs-mode --api-key --max-model-len --weight-transfer-config --data-parallel-size
        --enable-scale-out --mm-processor-kwargs --runner --hf-overrides --return-sampling-mask --enable-lora
        --max-lora-rank --lora-target-modules --api-server-count""",
    "Docker and enroot": "--build-arg --output",
}


def reasons_not_to_run(block):
    commands = re.sub(r"(?m)^\s*(\w+=\S+ +)*", "", block.text).replace("\n", " \n").splitlines()
    return {start for start in NOT_RUN if any(line.startswith(start) for line in commands)}


def follow(page, folder):
    for block in blocks(page):
        if block.file:
            (folder / block.file).write_text(block.text)
        elif block.language in SHELLS:
            print(run_shell(block.text, folder, only_checks=bool(reasons_not_to_run(block))))
        elif block.language == "python":
            with contextlib.chdir(folder):
                exec(block.text, {})


def bring_data(folder):
    """The files that pages ask their reader to bring: GSM8K's, and a dataset in verl's layout."""
    for name in ("train", "test"):
        write_lines(folder / "examples" / "gsm8k" / f"{name}.jsonl", [{"question": "1 + 1?", "answer": "#### 2"}])
        row = {"data_source": "sums", "prompt": [{"role": "user", "content": "1 + 1?"}], "extra_info": {"index": 0}}
        rows = [row | {"reward_model": {"style": "rule", "ground_truth": "2"}}] * 2
        datasets.Dataset.from_list(rows).to_parquet(folder / f"{name}.parquet")


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """As it is after the README and the first page. A folder with a Hub model's name is read in that model's place."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("examples", "launch"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.jsonl", "pictures"))
    shutil.copy(ROOT / "Makefile", folder)
    install_commands(folder)
    bring_data(folder)
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}  # the real model's, which few layouts divide
    tiny.make_model(folder / tiny.SMOLLM, **heads, hidden_size=36, num_hidden_layers=2, max_position_embeddings=8192)
    teacher = folder / tiny.SMOLLM.replace("135M", "360M")
    tiny.make_model(teacher, seed=1, num_hidden_layers=2, max_position_embeddings=8192)
    tiny_vlm.make_model(folder / tiny_vlm.SMOLVLM, max_position_embeddings=8192)
    architecture_only(folder / "Qwen/Qwen3-8B", {"model_type": "qwen3", **QWEN3, **QWEN3_8B})
    architecture_only(folder / "Qwen/Qwen3-30B-A3B", {"model_type": "qwen3_moe", **QWEN3, **QWEN3_30B, **EXPERTS})
    follow(README, folder)
    follow(FIRST_RUN, folder)
    return folder


def test_the_readme_and_the_first_page_end_in_exported_models(checkout):
    for run in ("quickstart", "first"):
        assert list((checkout / "runs" / run / "hf" / "iter_0000012").glob("*.safetensors"))
    assert list(checkout.glob("runs/2*/hf/iter_0000008/*.safetensors")), "from the README's Python"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page not in (README, FIRST_RUN)], ids=lambda page: page.stem
)
def test_the_commands_succeed(page, checkout, tmp_path):
    follow(page, shutil.copytree(checkout, tmp_path / "checkout"))


@pytest.mark.parametrize(
    ("text", "only_checks", "cause"),
    [
        ("examples/quickstart/train.sh --rl-no-such-flag", False, "unrecognized arguments"),
        ("examples/quickstart/train.sh --rl-lora-alpha 4", False, "no effect"),
        ("megatron-rl check missing.yaml &", False, "missing.yaml"),
        ("sbatch --nodes 1 launch/train.sbatch examples/qwen3-8b.sh", False, "NOT_RUN"),
        ("sbatch --nodes 1 --ntasks-per-node 3 launch/train.sbatch examples/qwen3-8b.sh", True, "exited with"),
        ("make no-such-target", True, "No rule"),
    ],
)
def test_a_wrong_command_would_fail(checkout, text, only_checks, cause):
    with pytest.raises(AssertionError, match=cause):
        run_shell(text, checkout, only_checks)


def test_each_reason_not_to_run_a_block_is_in_use():
    assert {start for page in PAGES for block in blocks(page) for start in reasons_not_to_run(block)} == set(NOT_RUN)


@each_page
def test_blocks_are_well_formed(page):
    assert "```" not in prose(page)
    for block in blocks(page):
        assert block.language in (*SHELLS, "python", "yaml", "json", "text"), f"name the language of:\n{block.text}"
        if block.language in SHELLS:
            assert not re.search(r"\.\.\.|…", block.text), f"write the whole command:\n{block.text}"
            subprocess.run(["shellcheck", "--shell", "bash", "-"], input=block.text, text=True, check=True)
        elif parse := {"yaml": yaml.safe_load, "json": json.loads}.get(block.language):
            assert parse(block.text)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    parts = (target.partition("#") for target in targets if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@each_page
def test_links_lead_somewhere(page):
    assert not [
        (path, anchor) for path, anchor in links(page) if not path.exists() or (anchor and anchor not in anchors(path))
    ]


def test_the_readme_lists_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {path for path, _ in links(README)}


@each_page
def test_the_files_and_targets_that_it_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"(?<![\w/])(?:benchmarks|examples|launch|megatron_rl|scripts|tests)/[\w./-]*\w", text)
    assert not [path for path in paths if not (ROOT / path).exists()]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)", text)) <= set(targets)


def test_the_pages_that_the_source_names_exist():
    files = [path for name in ("megatron_rl", "launch", "examples") for path in (ROOT / name).rglob("*")]
    sources = [path.read_text() for path in files if path.suffix in (".py", ".sh", ".sbatch", ".yaml")]
    assert not [name for text in sources for name in re.findall(r"docs/[\w-]+\.md", text) if not (ROOT / name).exists()]


@pytest.fixture(scope="module")
def known_flags():
    from megatron.training.arguments import add_megatron_arguments

    train = add_megatron_arguments(argparse.ArgumentParser())
    add_flags(train, f"{ROOT}/examples/own_algorithm/learned_baseline.py:LearnedBaseline")
    add_opposites(train)
    parsed = {
        flag for parser in (train, *flags_page.command_parsers().values()) for flag in parser._option_string_actions
    }
    benchmarks = "".join(path.read_text() for path in ROOT.glob("benchmarks/**/*.py"))
    others = " ".join(OTHER_PROGRAMS_FLAGS.values()).split()
    return {*parsed, "--help-all", "--version", *re.findall(r'add_argument\(\s*"(--[\w-]+)', benchmarks), *others}


@each_page
def test_the_flags_that_it_names_exist(page, known_flags):
    """One that ends in a hyphen, as in `--rl-image-*`, stands for all that begin so."""
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", page.read_text().replace("--[no-]", "--")))
    assert not [
        flag
        for flag in named - known_flags
        if not (flag.endswith("-") and any(known.startswith(flag) for known in known_flags))
    ]


def test_the_flags_page_is_what_the_parsers_say():
    assert flags_page.PAGE.read_text() == flags_page.page(), "run: python -m tests.flags_page"
