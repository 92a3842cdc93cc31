"""The scripts in launch/, with stand-ins for SLURM, the image and the run. on_slurm.py has the real ones."""

import ensurepip
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LOCAL, SBATCH, INSTALL = (ROOT / "launch" / name for name in ("local.sh", "train.sbatch", "install.py"))
PREFLIGHT = ROOT / "launch" / "preflight.sbatch"
RECIPES = sorted((ROOT / "examples").rglob("*.sh"))
AWKWARD = [
    "--stop",
    "two words",
    "",
    "it's",
    '{"a": [1,2]}',
    "{a,b}",
    "*",
    "$$",
    "${local_rank}",
    "a\nb\\",
    "--r",
    "--",
]
PRINT_ARGUMENTS = r'printf "%s\0" "$@" >"arguments.${RANK:-${SLURM_PROCID:-0}}"'


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return path


def arguments(path):
    return path.read_text().split("\0")[:-1]


def environment(folder, **variables):
    """Stand-ins in the folder's bin/ come first, then this Python's commands."""
    path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = ("CONTAINER_", "MAX_ATTEMPTS", "MASTER_", "RANK", "HF_HUB_CACHE", "SLURM_NTASKS", "SLURM_GPUS")
    settings += ("GENERATOR_", "REFERENCE_", "SERVER_IMAGE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    return inherited | {"PATH": path} | {name: str(value) for name, value in variables.items()}


def run(folder, *words, **variables):
    env = environment(folder, **variables)
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, timeout=120)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def test_local_gives_a_recipe_its_flags_intact_on_every_rank(tmp_path):
    write_script(tmp_path / "bin" / "megatron-rl", f'{PRINT_ARGUMENTS}; echo "$WORLD_SIZE at $MASTER_ADDR"')
    result = run(tmp_path, LOCAL, ROOT / "examples" / "qwen3-8b.sh", *AWKWARD, RANKS=2)
    assert (result.returncode, result.stdout) == (0, "2 at 127.0.0.1\n" * 2), result.stderr
    for rank in range(2):
        words = arguments(tmp_path / f"arguments.{rank}")
        assert words[0] == "train" and words[-len(AWKWARD) :] == AWKWARD


def test_local_takes_a_config_file_as_a_recipe(tmp_path):
    write_script(tmp_path / "bin" / "megatron-rl", PRINT_ARGUMENTS)
    assert run(tmp_path, LOCAL, "my run.yaml", "--lr", "1", RANKS=1).returncode == 0
    assert arguments(tmp_path / "arguments.0") == ["train", "--config", "my run.yaml", "--lr", "1"]


def test_local_signals_the_ranks_and_not_torchrun_which_would_cut_a_save_short(tmp_path):
    body = """
        trap 'touch "asked.$RANK"; until [[ -e saved ]]; do sleep 0.05; done; exit 0' TERM
        echo $$ >"up.$RANK"
        for _ in {1..1200}; do sleep 0.05; done"""
    words, env = [LOCAL, write_script(tmp_path / "run.sh", body)], environment(tmp_path, RANKS=2)
    # A suite that runs in the background inherits an ignored SIGINT, which a shell cannot trap.
    as_on_a_terminal = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(words, cwd=tmp_path, env=env, stderr=subprocess.PIPE, **as_on_a_terminal) as launcher:
        try:
            wait_until(lambda: len(list(tmp_path.glob("up.*"))) == 2)
            os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
            wait_until(lambda: len(list(tmp_path.glob("asked.*"))) == 2)
            assert launcher.poll() is None
        finally:
            (tmp_path / "saved").touch()
        # torchrun exits with 1 after a signal of its own, whatever the ranks do.
        assert launcher.wait(60) == 0, launcher.stderr.read()


@pytest.mark.parametrize(
    ("words", "ranks", "message"),
    [([], 1, "usage"), (["--lr"], 1, "usage"), (["missing.sh"], 1, "missing.sh"), (["megatron-rl"], 0, "RANKS")],
)
def test_local_names_a_mistake(tmp_path, words, ranks, message):
    result = run(tmp_path, LOCAL, *words, RANKS=ranks)
    assert result.returncode == 2 and message in result.stderr


@pytest.fixture
def attempt(tmp_path):
    """Runs the batch script once more, as SLURM does for one job."""
    commands = {
        "srun": r'while [[ $1 == --* ]]; do printf "%s\0" "$1"; shift; done >options; exec "$@"',
        "squeue": 'echo "${JOB_STATE:-RUNNING}"',
        "scontrol": """case "$1 $2" in
            "show hostnames") printf 'a\\nb\\n' ;;
            "show node") echo "   NodeAddr=address-of-$3 NodeHostName=$3" ;;
            "requeue 7") echo requeued ;;
            *) exit 1 ;;
        esac""",
        "megatron-rl": PRINT_ARGUMENTS,
        "ends": '[[ -z $1 ]] || echo "$1" >"$MEGATRON_RL_STATUS_FILE"; echo ran; exit "$2"',
    }
    for name, body in commands.items():
        write_script(tmp_path / "bin" / name, body)
    restarts = iter(range(100))

    def attempt(*words, script=SBATCH, **variables):
        job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "a,b", "SLURM_RESTART_COUNT": next(restarts)}
        return run(tmp_path, script, *words, **job | variables)

    return attempt


def lines(result):
    return result.stdout.splitlines()


def test_sbatch_gives_every_recipe_its_flags_intact(tmp_path, attempt):
    assert len(RECIPES) >= 8
    for command in (["megatron-rl", "train"], *([recipe] for recipe in RECIPES)):
        assert attempt(*command, *AWKWARD).returncode == 0
        words = arguments(tmp_path / "arguments.0")
        assert words[0] == "train" and words[-len(AWKWARD) :] == AWKWARD


def test_sbatch_takes_a_config_file_as_a_recipe(tmp_path, attempt):
    assert attempt("my run.yaml", "--lr", "1").returncode == 0
    assert arguments(tmp_path / "arguments.0") == ["train", "--config", "my run.yaml", "--lr", "1"]


def test_sbatch_names_the_first_nodes_address_whatever_it_inherits(attempt):
    result = attempt("bash", "-c", 'echo "$MASTER_ADDR:$MASTER_PORT,${RANK:-}"', MASTER_ADDR="stale", RANK=0)
    assert "address-of-a:20007," in lines(result)


@pytest.mark.parametrize(
    ("status", "code", "job_state", "requeued", "exits"),
    [
        ("stopped 2", 0, "RUNNING", True, 0),
        ("failed 2", 1, "RUNNING", True, 0),
        ("running 2", 137, "RUNNING", True, 0),
        ("", 143, "RUNNING", True, 0),
        ("finished 2", 0, "RUNNING", False, 0),
        ("", 0, "RUNNING", False, 0),
        ("refused -", 137, "RUNNING", False, 2),
        ("", 2, "RUNNING", False, 2),
        ("", 127, "RUNNING", False, 2),
        ("stopped 2", 0, "COMPLETING", False, 0),
    ],
)
def test_sbatch_requeues_only_a_run_that_can_go_on(attempt, status, code, job_state, requeued, exits):
    result = attempt("ends", status, str(code), JOB_STATE=job_state)
    assert ("requeued" in lines(result), result.returncode, result.stderr) == (requeued, exits, "")


def test_only_a_new_checkpoint_renews_the_attempts(attempt):
    for status in ("failed -", "running 0", "stopped 4", "", "failed -"):
        assert "requeued" in lines(attempt("ends", status, "1"))
    result = attempt("ends", "stopped 4", "0")
    assert result.returncode == 1 and "3 attempts in a row saved no checkpoint after step 4" in lines(result)[-1]


def test_restarts_that_slurm_makes_count_too(attempt):
    for _ in range(2):
        assert "ran" in lines(attempt("ends", "running 0", "137", JOB_STATE="COMPLETING", MAX_ATTEMPTS=2))
    (last,) = lines(attempt("ends", "running 0", "137", MAX_ATTEMPTS=2))
    assert "giving up" in last


def test_a_new_job_ignores_the_notes_of_an_old_one_with_its_number(attempt):
    for _ in range(2):
        assert "ran" in lines(attempt("ends", "", "1", JOB_STATE="COMPLETING", MAX_ATTEMPTS=1, SLURM_RESTART_COUNT=0))


def test_sbatch_names_a_mistake(attempt):
    for result, message in (
        (attempt(), "usage"),
        (attempt("true", MAX_ATTEMPTS="many"), "MAX_ATTEMPTS"),
        (attempt("true", SLURM_GPUS_ON_NODE=8), "--ntasks-per-node 8"),
    ):
        assert result.returncode == 2 and message in result.stderr
    assert attempt("true", SLURM_GPUS_ON_NODE=8, SLURM_NTASKS_PER_NODE=8).returncode == 0


def test_a_container_gets_its_mounts(tmp_path, attempt):
    cache, scratch = tmp_path / "model cache", tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "runs").symlink_to(scratch)
    settings = {"CONTAINER_IMAGE": "rl.sqsh", "CONTAINER_MOUNTS": "/data:/data:ro", "HF_DATASETS_CACHE": ""}
    assert attempt("megatron-rl", *AWKWARD, HF_HOME=cache, **settings).returncode == 0
    options = dict(option.split("=", 1) for option in arguments(tmp_path / "options"))
    assert (options["--container-image"], options["--container-workdir"]) == ("rl.sqsh", str(tmp_path))
    mounts = [f"{path}:{path}" for path in (tmp_path, scratch / ".slurm" / "7", cache)]
    assert options["--container-mounts"].split(",") == [*mounts, "/data:/data:ro"]
    assert cache.is_dir() and arguments(tmp_path / "arguments.0") == AWKWARD


@pytest.mark.parametrize("image", ["vllm.sqsh", ""])
def test_a_server_gets_its_image_and_no_limit_of_one_tasks_cpus(tmp_path, attempt, image):
    """From SLURM 23.11, sbatch's --cpus-per-task also sets SLURM_TRES_PER_TASK, which srun reads."""
    body = r"""
        [[ $1 == --job-name=generator ]] && role=server || role=trainer
        printf '%s\n' "$@" "${!SLURM_@}" "${!SRUN_@}" >"$role.part" && mv "$role.part" "$role"
        for _ in {1..600}; do [[ -e server ]] || sleep 0.05; done"""
    write_script(tmp_path / "bin" / "srun", body)
    per_task = {"SLURM_CPUS_PER_TASK": 8, "SRUN_CPUS_PER_TASK": 8, "SLURM_TRES_PER_TASK": "cpu=8"}
    servers = {"GENERATOR_NODES": 1, "GENERATOR_COMMAND": "vllm serve", "SLURM_NTASKS_PER_NODE": 8}
    images = {"CONTAINER_IMAGE": "rl.sqsh", "SERVER_IMAGE": image, "HF_HOME": tmp_path / "cache"}
    result = attempt("true", **per_task, **servers, **images)
    server, trainer = ((tmp_path / role).read_text().splitlines() for role in ("server", "trainer"))
    assert result.returncode == 0 and {"--cpus-per-task=8", "--container-image=rl.sqsh"} < set(trainer)
    assert f"--container-image={image or 'rl.sqsh'}" in server
    assert not [word for word in server if word in per_task or word.startswith("--cpus")]
    assert ("unless it has vLLM 0.32 or later, set SERVER_IMAGE" in result.stderr) == (not image)


@pytest.mark.parametrize("status", [0, 1, 2])
def test_preflight_runs_once_in_the_container_and_ends_with_its_status(tmp_path, attempt, status):
    write_script(tmp_path / "bin" / "megatron-rl", f"{PRINT_ARGUMENTS}; exit {status}")
    result = attempt(*AWKWARD, script=PREFLIGHT, CONTAINER_IMAGE="rl.sqsh", HF_HOME=tmp_path / "cache")
    assert (result.returncode, lines(result)[-1]) == (status, f"preflight.sbatch: ended with status {status}")
    assert "--container-image=rl.sqsh" in arguments(tmp_path / "options")
    assert arguments(tmp_path / "arguments.0") == ["preflight", *AWKWARD]


def test_preflight_names_a_mistake(attempt):
    for result, message in (
        (attempt("--allow-skips", script=PREFLIGHT), "a skipped check is a failure"),
        (attempt(script=PREFLIGHT, GENERATOR_NODES=1), "vLLM servers are not checked"),
    ):
        assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(("checks", "kernels", "fails"), [(0, 0, False), (1, 0, True), (0, 1, True)])
def test_make_test_gpu_installs_nothing_and_fails_with_either_part(tmp_path, checks, kernels, fails):
    body = f'echo "$2 $PYTHONPATH"; case $2 in megatron_rl) exit {checks} ;; pytest) exit {kernels} ;; esac'
    write_script(tmp_path / "bin" / "python3", body)
    result = run(tmp_path, "make", "-s", "-f", ROOT / "Makefile", "test-gpu", PYTHONPATH="site", MAKEFLAGS="")
    assert bool(result.returncode) == fails
    assert {f"megatron_rl {tmp_path}:site", f"pytest {tmp_path}:site"} < set(lines(result))


def distribution(name, version, *modules, requires=()):
    """The files of a package, as a wheel holds them and as they lie once installed."""
    info = f"{name}-{version}.dist-info"
    fields = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Requires-Dist: {r}" for r in requires),
    ]
    files = {f"{module}/__init__.py": "" for module in modules} | {
        f"{info}/METADATA": "\n".join(fields),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """This environment has none of its own. Unpacked, it keeps its bytecode from one call to the next."""
    folder = tmp_path_factory.mktemp("pip")
    with zipfile.ZipFile(next((Path(ensurepip.__file__).parent / "_bundled").glob("pip-*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder


@pytest.fixture
def install(tmp_path, pip):
    """Into a NeMo image's layout: torch outside the environment; Transformer Engine and a checkout's link inside."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    lay(tmp_path / "system", distribution("torch", "2.11.0a0+nv", "torch") | distribution("apex", "0.1", "apex"))
    lay(tmp_path / "checkout", {f"megatron/{part}/__init__.py": "" for part in ("core", "training", "rl")})
    editable = distribution("megatron_core", "0.21.0") | {"megatron.pth": str(tmp_path / "checkout")}
    editable["megatron_core-0.21.0.dist-info/RECORD"] += "megatron.pth,,\n"
    lay(site, editable | distribution("transformer_engine", "2.12+nv", "transformer_engine"))
    lay(site, {"system.pth": f"{tmp_path / 'system'}\n{pip}"})

    def install(needs="torch>=2.11.0a0", modules=(), **variables):
        for name, version, files, requires in [
            ("torch", "2.16.0", ["torch"], []),
            ("megatron_core", "0.21.0", ["megatron/core", "megatron/training"], ["torch"]),
            ("megatron_rl", "1", ["megatron_rl", *modules], ["megatron-core", needs]),
        ]:
            with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
                for path, text in distribution(name, version, *files, requires=requires).items():
                    wheel.writestr(path, text)
        offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}
        settings = offline | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": ""} | variables
        return run(tmp_path, tmp_path / "venv" / "bin" / "python", INSTALL, "megatron-rl", **settings)

    return install


def test_installing_swaps_megatron_and_keeps_the_rest(tmp_path, install):
    result = install()
    assert result.returncode == 0, result.stderr
    assert lines(result)[-1] == "kept apex 0.1, torch 2.11.0a0+nv, transformer_engine 2.12+nv"
    code = "import megatron.core, megatron_rl, torch; print(megatron.core.__file__, torch.__file__, sep='\\n')"
    core, torch = map(Path, lines(run(tmp_path, tmp_path / "venv" / "bin" / "python", "-c", code)))
    assert core.is_relative_to(tmp_path / "venv") and torch.is_relative_to(tmp_path / "system")


def test_installing_fails_when_it_needs_another_torch(tmp_path, install):
    result = install(needs="torch>=2.12")
    assert result.returncode == 1 and "newer image" in result.stderr and not list(tmp_path.glob("venv/**/torch*"))


def test_installing_fails_when_it_has_replaced_a_library(install):
    result = install(modules=["apex", "transformer_engine"])
    assert result.returncode == 1 and "replaced the image's apex, transformer_engine" in result.stderr


def test_installing_fails_when_a_checkout_shadows_the_wheel(tmp_path, install):
    result = install(PYTHONPATH=tmp_path / "checkout")
    assert result.returncode == 1
    for part in ("core", "rl"):
        assert f"megatron.{part} comes from {tmp_path / 'checkout'}" in result.stderr
