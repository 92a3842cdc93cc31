"""The bank's record of model calls: a restarted episode samples nothing twice, for as long as it asks the same."""

import functools
import shutil
import signal
import sys

import numpy as np
import pytest

from megatron_rl.device.patching import wrap
from megatron_rl.rollout import Completion, SamplingMask
from megatron_rl.storage.bank import Bank, BankSettings
from tests.launcher import read_lines, train, write_lines
from tests.stored_runs import FOLDER

AGENT = """
import json, os, pathlib, signal, sys, time, urllib.request

messages, run = [{"role": "user", "content": sys.stdin.read()}], os.getppid()
for call in range(1, 7):
    if call == 5 and pathlib.Path("kill").exists():
        pathlib.Path(f"fifth.{os.getpid()}").touch()
        while os.getppid() == run:
            if len(list(pathlib.Path().glob("fifth.*"))) == 2:  # both of the group's episodes
                os.kill(run, signal.SIGKILL)
            time.sleep(0.01)
        sys.exit(1)
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "policy", "messages": messages, "max_tokens": 3}).encode(),
        {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"},
    )
    reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    seen = "other" if call == 2 and pathlib.Path("changed").exists() else "go"
    messages += [reply["choices"][0]["message"], {"role": "user", "content": seen}]
pathlib.Path(os.environ["MEGATRON_RL_SCORE"]).write_text(str(sum(map(ord, str(messages)))))
"""
ONE_GROUP = (
    "--grpo-prompts-per-step 1 --grpo-group-size 2 --grpo-iterations 1 --grpo-kl-beta 0 --train-iters 1 --lr 1e-3 "
    "--seq-length 256 --eval-iters 0 --rl-durable-rollout-bank"
)


def note_requests(path):
    def noting(submit):
        def submitting(generator, request):
            with path.open("a") as file:
                print(request.prompt_tokens, file=file)
            submit(generator, request)

        return submitting

    wrap("megatron_rl.generation.megatron.generator:EngineGenerator.submit", noting)


def outside_agent(folder, model, keys=", replay_calls: true"):
    (folder / "agent.py").write_text(AGENT)
    write_lines(folder / "rows.jsonl", [{"prompt": "What is 1?"}])
    arguments = f"dataset: rows.jsonl, command: ['{sys.executable}', -S, agent.py]{keys}"
    (folder / "env.yaml").write_text(f"- {{agent_type: CommandAgent, agent_args: {{{arguments}}}}}")
    return "--hf-model", model, "--langrl-env-config", folder / "env.yaml", ONE_GROUP


def killed_at_the_fifth_call(out, folder, *flags, ranks=1):
    """The prompts that were sampled for until then."""
    (folder / "kill").touch()
    run = train(out, *flags, ranks=ranks, check=False, before=functools.partial(note_requests, folder / "before"))
    assert run.statuses[0] == -signal.SIGKILL
    (folder / "kill").unlink()
    return read_lines(folder / "before")


def continued(out, folder, *flags):
    run = train(out, *flags, before=functools.partial(note_requests, folder / "after"))
    return run, read_lines(folder / "after")


@pytest.mark.parametrize(("more", "ranks"), [("", 1), ("--rl-generator-ranks 1", 2)])
def test_an_outside_agent_killed_at_its_fifth_call_samples_none_of_the_first_four_again(
    out, tmp_path, model, more, ranks
):
    flags = outside_agent(tmp_path, model)
    before = killed_at_the_fifth_call(out, tmp_path, *flags, more, ranks=ranks)
    run, after = continued(out, tmp_path, *flags)
    assert len(before) == 2 * 4 and len(after) == 2 * 2 and not any(prompt in before for prompt in after)
    assert "8 finished model calls of 1 unfinished groups" in run.out and run.steps[0]["bank/restored_calls"] == 8
    whole = train(tmp_path / "whole", *flags)
    for own, expected in zip(run.rollouts(1), whole.rollouts(1), strict=True):
        assert own.pop("logprobs") == pytest.approx(expected.pop("logprobs"), abs=1e-5)
        assert own == expected
    assert run.steps[0]["grad_norm"] == pytest.approx(whole.steps[0]["grad_norm"], rel=1e-5)
    assert run.steps[0]["grad_norm"] > 0 and not list(out.glob("checkpoints/rollout_bank/**/*.jsonl"))


def test_an_episode_samples_again_from_where_a_tool_answers_otherwise(out, tmp_path, model):
    flags = outside_agent(tmp_path, model)
    killed_at_the_fifth_call(out, tmp_path, *flags)
    (tmp_path / "changed").touch()
    run, after = continued(out, tmp_path, *flags)
    assert run.steps[0]["bank/restored_calls"] == 2 * 2 and len(after) == 2 * 4


def test_episodes_with_tools_are_recorded_only_if_they_ask_for_it(out, tmp_path, model):
    flags = outside_agent(tmp_path, model, keys="")
    killed_at_the_fifth_call(out, tmp_path, *flags)
    assert not list(out.glob("checkpoints/rollout_bank/**/*.jsonl"))
    assert "if their tools may run twice, set replay_calls" in out.with_name("run.0.out").read_text()


def episode_of(folder, fits=lambda versions: True, row=("env", 7), episode=0, warn=print):
    bank = Bank(BankSettings(folder, "digest", 0), warn)
    bank.calls.contents = bank.calls.scan(5)
    return bank.calls.open((5, 3), row, fits).of(episode)


def said(*tokens, reason="stop", **fields):
    return Completion(-1, list(tokens), [-1 / 3] * len(tokens), reason, 5, **fields)


def test_a_record_answers_only_a_call_that_could_have_ended_so(tmp_path):
    writer = episode_of(tmp_path)
    stopped, cut = writer.question([1], ()), writer.question([2], ("a",))
    writer.add(stopped, 0, said(8, 9))
    writer.add(cut, 0, said(8, 9, reason="length"))
    assert [bool(episode_of(tmp_path).take(stopped, limit, 0)) for limit in (1, 2, 3)] == [False, True, True]
    assert [bool(episode_of(tmp_path).take(cut, limit, 0)) for limit in (1, 2, 3)] == [False, True, False]
    for other in ({"row": ("env", 8)}, {"episode": 1}, {"fits": lambda versions: versions != [5]}):
        reader = episode_of(tmp_path, **other)
        assert reader.take(reader.question([1], ()), 2, 0) is None
    reader = episode_of(tmp_path)
    assert reader.take(reader.question([2], ()), 2, 0) is None
    assert reader.take(stopped, 2, 0) == said(8, 9) and reader.take(stopped, 2, 0) is None


def test_calls_that_ran_at_once_never_get_the_same_sample(tmp_path):
    writer = episode_of(tmp_path)
    for seed in (11, 12):
        writer.add(question := writer.question([1], ()), seed, said(seed))
    reader = episode_of(tmp_path)
    assert [reader.take(question, 1, seed).tokens for seed in (12, 10)] == [[12], [11]]
    assert reader.unused_seed(question, 13) == 13 and reader.unused_seed(question, 11) not in (11, 12)


def test_calls_read_back_whole_from_a_file_cut_at_any_line_and_store_shared_routes_once(tmp_path):
    routes = np.random.default_rng(0).integers(9, size=(3000, 3, 2), dtype=np.int16)
    more = {"later_versions": ((1, 6),), "sampling_mask": SamplingMask.of([[4, 300], [5]])}
    calls = [said(4, 5, routes=routes[: 1000 * turn], **more) for turn in (1, 2, 3)]
    writer = episode_of(tmp_path)
    for turn, completion in enumerate(calls):
        writer.add(writer.question([turn], ()), 0, completion)
    (path,) = tmp_path.glob("calls/*")
    assert path.stat().st_size < 1.5 * routes.nbytes
    lines = path.read_bytes().splitlines(keepends=True)
    damages = {b"".join(lines): 3, b"".join(lines)[:-9]: 2, b"".join([*lines[:2], b"[]\n", lines[3]]): 1}
    for content, count in damages.items():
        path.write_bytes(content)
        reader = episode_of(tmp_path, warn=(warnings := []).append)
        found = [reader.take(reader.question([turn], ()), 2, 0) for turn in range(3)]
        np.testing.assert_equal([vars(each) for each in found if each], [vars(each) for each in calls[:count]])
        assert len(warnings) == (count < 3)


def test_a_stored_call_still_answers(tmp_path):
    """The file was written once, and is never made again."""
    (tmp_path / "calls").mkdir()
    shutil.copy(FOLDER / "format_2_calls.jsonl", tmp_path / "calls" / "iter_0000006.digest.writer.jsonl")
    reader, routes = episode_of(tmp_path), np.arange(8, dtype=np.int16).reshape(4, 1, 2)
    assert reader.take(reader.question([1], ()), 2, 0).routes.tolist() == routes[:2].tolist()
    second = reader.take(reader.question([1, 4, 5], ("a",)), 2, 0)
    expected = said(6, 7, routes=routes, later_versions=((1, 6),), sampling_mask=SamplingMask.of([[6, 300], [7]]))
    np.testing.assert_equal(vars(second), vars(expected))
