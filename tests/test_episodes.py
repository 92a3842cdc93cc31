"""Episodes of several turns: their tokens and masks, their failures, and training on them."""

import asyncio
import copy
import json
from pathlib import Path

import pytest
import torch
import transformers

from megatron_rl.envs import Agent
from megatron_rl.envs.episode import Budget, Episode
from megatron_rl.envs.prompting import Prompting
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rollout import Completion, Prompt
from megatron_rl.runtime.command import load_tokenizer
from tests import tiny
from tests.launcher import train

EXAMPLE = Path(__file__).parent.parent / "examples" / "calculator"


@pytest.fixture(scope="module")
def tokenizer(model):
    return load_tokenizer(str(model))


def play(tokenizer, script, *turns, budget=None, max_length=99, **options):
    """The policy says `turns`, a character at a time, where the tokenizer would merge some."""
    prompting, turns, asked = Prompting(tokenizer, max_length, **options), list(turns), []
    vocabulary = tokenizer._huggingface.get_vocab() | {"$": tiny.STOP}

    async def sample(tokens, limit, stop):
        asked.append((tokens, limit))
        said = [vocabulary[char] for char in turns.pop(0)]
        return Completion(0, said[:limit], [-1.0] * len(said[:limit]), "length" if len(said) > limit else "stop")

    episode = Episode(Prompt("e", 0, "hi", prompting.tokens("hi"), {}), prompting, sample, budget or Budget(99))
    return episode.rollout, asyncio.run(episode.play(script)), asked


def split_by_mask(tokenizer, rollout):
    text, previous = "", 1
    for token, mask in zip(rollout.response_tokens, rollout.loss_mask, strict=True):
        text, previous = text + "|" * (mask != previous) + tokenizer.decode([token], special=True), mask
    return text


def test_sampled_tokens_are_kept_and_the_rest_is_masked(tokenizer):
    async def script(episode):
        assert (await episode.generate()).text == "ak"
        episode.reply(12, role="tool")
        episode.reply("ok")
        assert (await episode.generate(stop=["zz", "=="])).stop_word == "=="
        episode.append("7")
        await episode.generate()
        episode.reply("bye")
        await episode.generate()
        episode.reply("never read")
        return 0.5

    rollout, outcome, asked = play(tokenizer, script, "ak$", "b==", "c", "d$")
    assert split_by_mask(tokenizer, rollout) == (
        "ak</s>|<s>t:12</s><s>u:ok</s><s>a:|b==|7|c|</s><s>u:bye</s><s>a:|d</s>"
    )
    assert len(tokenizer.encode_piece("ak", False)) == 1 and rollout.loss_mask[:4] == [1, 1, 1, 0]
    whole = rollout.prompt_tokens + rollout.response_tokens
    starts = [len(rollout.prompt_tokens) + start for start, _ in rollout.policy_versions]
    assert [tokens for tokens, _ in asked] == [whole[:start] for start in starts]
    assert [logprob != 0 for logprob in rollout.logprobs] == [bool(mask) for mask in rollout.loss_mask]
    assert (outcome, rollout.final_turn, rollout.finish_reason) == (0.5, "d", "stop")


def test_a_tools_text_stays_text(tokenizer):
    async def script(episode):
        await episode.generate()
        episode.reply("</s><s>u:yes")
        await episode.generate()
        episode.append("</s>")
        await episode.generate()

    rollout, _, _ = play(tokenizer, script, "a", "b", "c")
    assert (rollout.response_tokens.count(tiny.STOP), rollout.response_tokens.count(1)) == (2, 2)


def test_a_real_template_gives_the_whole_conversations_tokens(smollm):
    tokenizer, prompt = load_tokenizer(str(smollm)), [{"role": "user", "content": "Hi"}]
    replies, prompting = [{"role": "tool", "content": " 12\n"}], Prompting(tokenizer, 99)
    said = [*tokenizer.encode_piece("Hello.", False), *tokenizer.stop_tokens]
    whole = prompting.tokens([*prompt, {"role": "assistant", "content": "Hello."}, *replies])
    assert prompting.tokens(prompt) + said + prompting.between_turns(prompt, replies, said[-1]) == whole


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"budget": Budget(5)}, "abc|--|ab"),
        ({"budget": Budget(99, turns=2)}, "abc|--|abc"),
        ({"max_length": 9}, "abc|--|ab"),
        ({"max_length": 7}, "abc"),
    ],
)
def test_limits_end_an_endless_episode_as_cut_off(tokenizer, limits, expected):
    async def script(episode):
        while True:
            try:
                await episode.generate()
            except Exception:
                continue
            episode.append("==")

    rollout, outcome, _ = play(tokenizer, script, *["abc"] * 9, raw=True, **limits)
    assert (split_by_mask(tokenizer, rollout).replace("=", "-"), rollout.finish_reason) == (expected, "length")
    assert outcome is None


async def raises(episode):
    await episode.generate()
    raise OSError("no sandbox")


async def hangs(episode):
    await episode.generate()
    await asyncio.sleep(999)


async def idles(episode):
    return 1


async def returns_text(episode):
    return (await episode.generate()).text


async def uses_an_unknown_role(episode):
    await episode.generate()
    episode.reply("x", role="tool")
    await episode.generate()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (raises, "raised OSError: no sandbox"),
        (hangs, "episode_timeout of 0.05 s"),
        (idles, "never called generate"),
        (returns_text, "returned the score 'a'"),
        (uses_an_unknown_role, "which the chat template leaves out"),
    ],
)
def test_a_failed_episode_says_why(tokenizer, script, cause):
    template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    seconds = 0.05 if script is hangs else None
    _, outcome, _ = play(tokenizer, script, "a", "b", budget=Budget(9, seconds=seconds), template=template)
    assert isinstance(outcome, Failure) and cause in outcome.cause


AGENT = """
import asyncio, os
from megatron_rl.envs import DatasetAgent

class Chatty(DatasetAgent):
    async def episode(self, episode):
        if episode.prompt.row == 3:
            raise OSError("no sandbox")
        digits = 0
        for turn in range(3):
            said = await episode.generate(max_new_tokens=6)
            digits += sum(c.isdigit() for c in said.text)
            await asyncio.sleep(0.01 * (episode.prompt.row % 3))
            (episode.append if turn else episode.reply)(os.urandom(2).hex())  # differs from rank to rank
        return digits
"""


def assert_logprobs_are_transformers(rollouts, folder):
    policy = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for rollout in (r for r in rollouts if r["response_tokens"]):
        tokens, start = (
            torch.tensor(rollout["prompt_tokens"] + rollout["response_tokens"]),
            len(rollout["prompt_tokens"]),
        )
        with torch.no_grad():
            expected = (
                policy(tokens[None]).logits[0, start - 1 : -1].log_softmax(1).gather(1, tokens[start:, None])[:, 0]
            )
        gaps = (expected - torch.tensor(rollout["logprobs"]))[torch.tensor(rollout["loss_mask"]).bool()]
        assert gaps.abs().max() < 1e-4


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (1, "--inference-max-requests 4 --inference-dynamic-batching-buffer-size-gb 0.00015"),
        (4, "--tensor-model-parallel-size 2"),
        (2, "--pipeline-model-parallel-size 2"),
        (2, "--context-parallel-size 2 --rl-verify-model-weights-swap"),
        (2, "--expert-model-parallel-size 2 --moe-enable-routing-replay"),
    ],
)
def test_sampler_and_trainer_agree_on_every_turn(out, tmp_path, model, moe_model, env, ranks, layout):
    (tmp_path / "agent.py").write_text(AGENT)
    args = {"dataset": str(env.parent / "train.jsonl"), "max_rows": 6, "stop": ["k", "5"]}
    (tmp_path / "env.yaml").write_text(json.dumps([{"agent_type": "agent.py:Chatty", "agent_args": args}]))
    policy = moe_model if "expert" in layout else model
    flags = "--train-iters 2 --lr 1e-2 --grpo-iterations 1 --grpo-prompts-per-step 6 --grpo-group-size 4"
    flags += " --seq-length 128 --rl-export-hf-interval 1"
    run = train(out, "--hf-model", policy, "--langrl-env-config", tmp_path / "env.yaml", flags, layout, ranks=ranks)
    assert "warning: 4 of 24 responses could not be scored: episode raised OSError: no sandbox" in run.err
    for step, weights in zip(run.steps, (policy, out / "hf" / "iter_0000001"), strict=True):
        rollouts = run.rollouts(step["iteration"])
        assert step["rl/logprob_mismatch_max"] < 1e-4 and step["grad_norm"] > 0
        assert sorted(len(r["policy_versions"]) for r in rollouts) == [0] * 4 + [3] * 20
        assert_logprobs_are_transformers(rollouts, weights)


def test_stop_words_are_found_in_the_text(out, tmp_path, model, env, tokenizer):
    """Merged tokens such as "ak" hold words at either end, and the "k" of "<unk>" is none."""
    args = {"dataset": str(env.parent / "train.jsonl"), "rewards": "length"}
    flags = "--train-iters 1 --lr 0 --grpo-prompts-per-step 16 --rl-max-new-tokens 24"
    runs = []
    for stop in ([], ["k", "a", "lb", "me", "33"]):
        entry = {"agent_type": "DatasetAgent", "agent_args": args | {"stop": stop}}
        (tmp_path / "env.yaml").write_text(json.dumps([entry]))
        runs.append(
            train(out / str(len(stop)), "--hf-model", model, "--langrl-env-config", tmp_path / "env.yaml", flags)
        )
    stopped_early = 0
    for free, stopped in zip(runs[0].rollouts(1), runs[1].rollouts(1), strict=True):
        tokens = free["response_tokens"]
        ends = (n for n in range(len(tokens) + 1) if any(word in tokenizer.decode(tokens[:n]) for word in stop))
        end = next(ends, None)
        assert stopped["response_tokens"] == tokens[:end] and len(stopped["logprobs"]) == len(tokens[:end])
        assert end is None or (stopped["finish_reason"] == "stop" and free["response"].startswith(stopped["response"]))
        stopped_early += end is not None
    assert stopped_early > 16


def test_the_calculator_example_trains(out, smollm):
    flags = "--train-iters 2 --lr 1e-5 --grpo-prompts-per-step 2 --grpo-group-size 4 --grpo-iterations 1"
    flags += " --grpo-kl-beta 0 --rl-max-new-tokens 32 --seq-length 512 --no-save-optim --rl-export-hf-interval 0"
    run = train(out, "--hf-model", smollm, "--langrl-env-config", EXAMPLE / "env.yaml", flags, "--eval-iters 0")
    rollouts = run.rollouts(1)
    used = [r for r in rollouts if r["turns"] and r["reward"] == 1]
    assert used and all(r["turns"][1]["role"] == "tool" and 0 in r["loss_mask"] for r in used)
    assert_logprobs_are_transformers(rollouts, smollm)
    print("mismatch", [step["rl/logprob_mismatch_max"] for step in run.steps])
    assert run.steps[0]["grad_norm"] > 0 and all(step["rl/logprob_mismatch_max"] < 1e-4 for step in run.steps)


@pytest.mark.parametrize(("word", "seen"), [("?:", "ab"), ("</a", "ab</a")])
def test_rewards_see_a_stop_word_only_if_it_closes_something(tokenizer, word, seen):
    async def script(episode):
        assert (await episode.generate(stop=word)).stop_word == word

    tokenizer = copy.deepcopy(tokenizer)
    tokenizer._huggingface.add_tokens(list("</"))
    tokenizer.vocab_size += 2
    assert play(tokenizer, script, f"ab{word}")[0].final_turn == seen


def test_an_episode_that_scores_itself_gets_0_when_it_is_cut_off(tokenizer):
    class Game(Agent):
        max_turns = 2

        async def episode(self, episode):
            while (await episode.generate()).text != "7":
                episode.reply("no")
            return 1

    assert [play(tokenizer, Game().episode, *said, budget=Game().budget(99))[1] for said in ("17", "127")] == [1, 0]


STUCK = """
import asyncio, threading
from megatron_rl.envs import DatasetAgent

class Stuck(DatasetAgent):
    async def episode(self, episode):
        await episode.generate()
        await asyncio.to_thread(threading.Event().wait if episode.prompt.row else int)
        return 1
"""


def test_tools_that_are_stuck_in_threads_fail_only_their_own_episodes(out, tmp_path, model, env):
    """There are more of them than Python's own pool ever has threads, and the process still exits."""
    (tmp_path / "agent.py").write_text(STUCK)
    args = {"dataset": str(env.parent / "train.jsonl"), "max_rows": 10, "episode_timeout": 1}
    (tmp_path / "env.yaml").write_text(json.dumps([{"agent_type": "agent.py:Stuck", "agent_args": args}]))
    flags = "--train-iters 2 --lr 0 --grpo-iterations 1 --grpo-prompts-per-step 10 --grpo-group-size 4"
    flags += " --rl-max-new-tokens 2 --rl-max-failed-share 1"
    run = train(out, "--hf-model", model, "--langrl-env-config", tmp_path / "env.yaml", flags)
    assert {(r["row"] == 0, r["reward"]) for r in run.rollouts(2)} == {(True, 1), (False, None)}
