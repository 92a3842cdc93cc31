"""The agents against the real OpenEnv, NeMo Gym and verifiers, on loopback. `make test-ecosystems` installs them."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from megatron_rl.errors import UserError
from tests.ecosystems import call, open_agent, play, play_all, transcript
from tests.launcher import free_port, read_lines, train, write_lines

HERE = Path(__file__).parent / "ecosystems"
SWITCHED_OFF = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "ENABLE_WEB_INTERFACE": "false",
    "OTEL_SDK_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "disabled",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """With a home of its own, so that no account's settings are found."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (SWITCHED_OFF | {"HOME": str(tmp_path_factory.mktemp("home"))}).items():
            patch.setenv(name, value)
        yield


@contextlib.contextmanager
def serving(variable, program):
    port = free_port()
    with subprocess.Popen([os.environ[variable], HERE / program, str(port)], cwd=os.environ["HOME"]) as server:
        try:
            deadline = time.monotonic() + 240
            while True:
                assert server.poll() is None and time.monotonic() < deadline
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def openenv():
    with serving("OPENENV_PYTHON", "openenv_server.py") as url:
        yield url


@pytest.fixture(scope="module")
def nemo_gym():
    with serving("NEMO_GYM_PYTHON", "nemo_gym_server.py") as url:
        yield url


@pytest.fixture
def guessing(openenv, tmp_path):
    keys = {"url": f"{openenv}/guess", "task": "Guess.", "action": "number", "observation": "hint"}
    return lambda **own: open_agent(tmp_path, "OpenEnvAgent", **keys | own)


def test_openenv_by_text_with_more_episodes_than_the_server_holds(guessing):
    agent = guessing(reset={"secret": 4})
    first, second, broken = play_all(agent, [["2", "four", "4"], ["4"], ["13"]])
    assert (first.turn_rewards, first.reward, second.reward, broken.reward) == ([-0.25, 0, 1], 0.75, 1, None)
    assert f"Guess.\n\ngame {first.row}" in transcript(first) and "valid integer" in transcript(first)
    assert "unlucky" in broken.failure


def test_openenv_names_a_wrong_action(guessing):
    assert "number: Field required" in play(guessing(action="guess"), "4").failure
    assert "set action" in play(guessing(action=None), "4").failure


def test_openenv_keeps_a_session_while_the_model_trains(guessing):
    assert play(guessing(), "7", thinks=lambda: time.sleep(3)).reward == 1


def test_openenv_tools(openenv, tmp_path):
    agent = open_agent(tmp_path, "OpenEnvAgent", url=f"{openenv}/counter", task="Count to 5.")
    script = [call("add", amount=1) + call("add", amount=1), call("add", amount="x"), call("add", amount=3)]
    right, idle = play_all(agent, [script, ["no"]])
    assert (right.turn_rewards, right.correct, idle.reward) == ([0, 0, 1], True, 0)
    assert "Add to the count." in transcript(right) and "tool:count 2</s>" in transcript(right)
    assert "'error'" in transcript(right)


def shipped(nemo_gym, folder, name):
    (data,) = Path(os.environ["NEMO_GYM_PYTHON"]).parents[1].glob(f"lib/*/site-packages/resources_servers/{name}/data")
    rows = read_lines(data / "example.jsonl")[:1]
    return open_agent(folder, "NemoGymAgent", rows, url=f"{nemo_gym}/{name}"), rows[0]


def test_nemo_gym_keeps_each_episodes_session(nemo_gym, tmp_path):
    agent, _ = shipped(nemo_gym, tmp_path, "example_session_state_mgmt")
    add = [call("increment_counter", count=count) for count in (1, 2, "x")]
    scripts = [[add[0], add[2], "<tool_call>{", "<think>so</think>" + add[1] + call("get_counter_value"), "6"]]
    right, wrong = play_all(agent, [*scripts, [add[0], "4"]])
    assert (right.reward, wrong.reward) == (1, 0), right.failure
    assert 'tool:{"count":6}' in transcript(right) and "int_parsing" in transcript(right)


def test_nemo_gym_reads_the_answer(nemo_gym, tmp_path):
    agent, row = shipped(nemo_gym, tmp_path, "mcqa")
    scripts = [[f"<think>hm</think>\\boxed{{{row['expected_answer']}}}"], ["\\boxed{J}"], [""], ["a" * 5000]]
    assert [rollout.reward for rollout in play_all(agent, scripts)] == [1, 0, 0, 0]


def verifiers_keys(folder, task=None, **env):
    shutil.copy(HERE / "doubling.py", folder)
    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    env = {"taskset": {"id": "doubling", "task": task or {}}, "agent": agent} | env
    return {"python": os.environ["VERIFIERS_PYTHON"], "env": env}


def test_verifiers(tmp_path):
    keys = verifiers_keys(tmp_path, agent={"harness": {"id": "null"}})
    agent = open_agent(tmp_path, "VerifiersAgent", hold_out=2, **keys)
    assert sorted(agent.train_prompt(position, 0).row for position in range(6)) == [*range(6)]
    right, wrong, broken = play_all(agent, [["12"], ["cocoa"], ["crash"]], agent.eval_prompts(1)[0])
    assert (right.reward, wrong.reward, broken.reward) == (1, 0, None), right.failure
    assert transcript(right) == "<s>user:Double 6.</s><s>assistant:12</s>" and "the scorer broke" in broken.failure
    assert not (Path.home() / ".cache" / "uv").exists() and not (Path.home() / ".local").exists()


def test_verifiers_tools(tmp_path):
    agent = open_agent(
        tmp_path, "VerifiersAgent", max_tasks=1, max_turns=2, **verifiers_keys(tmp_path, {"has_tool": True})
    )
    right, endless = play_all(agent, [["cocoa" + call("double", number=0), "0"], [call("double", number=1)] * 2])
    assert right.reward == 1 and "twice that is 0" in transcript(right), right.failure
    assert (endless.reward, endless.finish_reason) == (0, "length")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"agent": {}}, "harness bash would run the model's code with no sandbox"),
        ({"agent": {"runtime": {"type": "prime"}}}, "env.agent.runtime is the hosted prime"),
        ({"task": {"judges": [{"id": "reference"}]}}, "judges.0 would call verifiers' hosted model"),
        ({"agnet": {}}, "verifiers refuses agnet"),
        ({"taskset": {"id": "absent"}}, "taskset 'absent' not found"),
    ],
)
def test_verifiers_settings_are_refused_before_anything_runs(tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        open_agent(tmp_path, "VerifiersAgent", **verifiers_keys(tmp_path, **changes))


def test_training_with_verifiers_and_openenv(out, tmp_path, model, openenv):
    game = {"url": f"{openenv}/guess", "task": "guess", "action": "number", "observation": "hint", "max_turns": 2}
    entries = [("VerifiersAgent", verifiers_keys(tmp_path)), ("OpenEnvAgent", game)]
    env = write_lines(tmp_path / "env.yaml", [[{"agent_type": kind, "agent_args": keys} for kind, keys in entries]])
    flags = "--train-iters 1 --grpo-prompts-per-step 2 --grpo-group-size 2 --rl-max-new-tokens 4 --seq-length 256"
    rollouts = train(out, "--hf-model", model, "--langrl-env-config", env, flags, "--lr 1e-3").rollouts(1)
    assert [line["env_id"] for line in rollouts if line["reward"] is not None] == ["doubling"] * 2 + ["openenv"] * 2
