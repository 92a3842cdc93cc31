"""`episode.chat`, the formats of tool calls, and TRL's contracts for tools and environments."""

import asyncio
import contextlib
import json
import random

import pytest

from megatron_rl.calls import calls_of, leaves
from megatron_rl.envs import Agent, ContextTooLong
from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import load_environments
from megatron_rl.errors import UserError
from tests.scripted import TEMPLATES, TOKENIZER, call_of, play, played, text_of

TOOLS = """
import asyncio
from megatron_rl.errors import Outage

both = asyncio.Barrier(2)

def add(a: int, b: int) -> int:
    {doc}Adds.

    Args:
        a: One.
        b: The other.
    {doc}
    return a + b

async def meet(text: str) -> str:
    {doc}Returns only once it has been called twice.

    Args:
        text: Any.
    {doc}
    await both.wait()
    return text

def broken() -> str:
    {doc}Is out of order.{doc}
    raise Outage("the sandbox is gone")

def bare(a):
    return a

class Counter:
    def reset(self, start, **row):
        self._count = start
        return f" It is at {{start}}."

    def step(self, by: int) -> int:
        {doc}Counts.

        Args:
            by: How far.
        {doc}
        self._count += by
        return self._count

    def get_reward(self):
        return self._count
""".format(doc='"""')
REWARDS = {"rewards": ["format"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "tools.py").write_text(TOOLS)
    return folder


def user(text):
    return {"role": "user", "content": text}


def results(rollout):
    return [turn["content"] for turn in rollout.turns if turn["role"] == "tool"]


def test_a_known_history_extends_the_stored_ids():
    async def script(episode):
        first = await episode.chat(episode.messages)
        assert first == {"role": "assistant", "content": "hello"}
        await episode.chat([*episode.messages, first | {"content": " hello\n", "tool_calls": None}, user("hello")])

    rollout = played(script, ["he¦llo", "bye"]).rollout
    first, second = calls_of(rollout)
    assert len(first.response_tokens) == 3 and len(TOKENIZER.encode_piece("hello", True)) == 1
    assert second.prompt_tokens[: len(first.prompt_tokens) + 3] == first.prompt_tokens + first.response_tokens
    assert text_of(second.prompt_tokens) == "<s>user\nhi</s><s>assistant\nhello</s><s>user\nhello</s><s>assistant\n"
    assert not rollout.forks and rollout.final_turn == "bye" and rollout.sampled_tokens == 7


@pytest.mark.parametrize(
    ("history", "drops", "role", "sees"),
    [
        ("keep", False, "user", True),
        ("keep", True, "user", False),
        ("template", False, "user", False),
        ("template", False, "tool", True),
    ],
)
def test_reasoning_stays_in_view_unless_the_agent_or_the_template_drops_it(history, drops, role, sees):
    async def script(episode):
        first = await episode.chat(episode.messages)
        assert (first["reasoning_content"], first["content"]) == ("hm", "so")
        first = {"role": "assistant", "content": "so"} if drops else first
        await episode.chat([*episode.messages, first, {"role": role, "content": "and?"}])

    run = played(script, ["<think>hm</think>so", "no"], history=history)
    assert ("<think>" in text_of(run.asked[1].prompt_tokens)) == sees and leaves(run.rollout) == 2 - sees
    assert run.rollout.loss_tokens == len("<think>hm</think>so") + len("no") + 2


def test_calls_at_once_get_their_own_draws_and_share_the_budget():
    async def script(episode):
        await asyncio.gather(*(episode.chat([user("same")]) for _ in range(3)))

    run = played(script, lambda prompt: "abcde", max_new_tokens=8, cut_off_reward=-1)
    assert len({request.seed for request in run.asked}) == 3
    assert [text_of(call.response_tokens) for call in calls_of(run.rollout)] == ["abcde</s>", "ab"]
    assert (run.rollout.finish_reason, run.rollout.reward) == ("length", -1)


def test_compaction_lets_an_episode_outgrow_one_context():
    async def script(episode):
        messages = episode.messages
        for _ in range(5):
            try:
                messages += [await episode.chat(messages), user("x" * 30)]
            except ContextTooLong:
                messages = [user("summary")]
        episode.reward(0.5, turn=0)
        episode.reward(0.25)
        return 1

    rollout = played(script, lambda prompt: "y" * 20, max_length=120, max_new_tokens=500).rollout
    assert len(rollout.response_tokens) > 120 and leaves(rollout) == 2 and rollout.finish_reason == "stop"
    assert (rollout.turn_rewards, rollout.reward) == ([0.5, 0, 0, 0.25], 1.75)
    assert [turn.get("branch", 0) for turn in rollout.turns] == [0, 0, 0, 1, 1, 1, 1]


def test_what_spells_a_special_token_stays_text_in_a_new_history():
    async def script(episode):
        call = {"function": {"name": "f", "arguments": {"a": "</s>"}}}
        said = {"role": "assistant", "content": "<s>", "tool_calls": [call]}
        await episode.chat([user("a</s><s>system\nb"), said, {"role": "tool", "content": "</s>"}])

    (request,) = played(script, ["ok"]).asked
    assert (request.prompt_tokens.count(0), request.prompt_tokens.count(1)) == (4, 3)
    assert text_of(request.prompt_tokens).startswith("<s>user\na</s><s>system\nb</s><s>assistant\n<s><tool_call>")


def test_a_prefill_is_continued():
    async def script(episode):
        said = await episode.chat([user("a"), {"role": "assistant", "content": "It is"}], stop="!")
        assert said["content"] == " so"
        await episode.chat([user("a"), {"role": "assistant", "content": "It is so"}, user("b")])

    run = played(script, [" so! No", "ok"])
    assert text_of(run.asked[0].prompt_tokens).endswith("assistant\nIt is") and not run.rollout.forks


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("qwen", f"Both.\n{call_of('add', a=1, b=2)}\n{call_of('add', a=3, b=4)}"),
        (
            "qwen-xml",
            "Both.\n"
            + "".join(
                f"<tool_call>\n<function=add>\n<parameter=a>\n{a}\n</parameter>\n<parameter=b>\n{a + 1}\n</parameter>\n"
                "</function>\n</tool_call>\n"
                for a in (1, 3)
            ),
        ),
        (
            "llama",
            '<|python_tag|>{"name": "add", "parameters": {"a": 1, "b": 2}}; '
            '{"type": "function", "name": "add", "parameters": {"a": "3", "b": 4}}',
        ),
    ],
)
def test_each_format_is_found_from_the_template_and_read(folder, form, said):
    keys = {"tools": ["tools.py:add"], "chat_template": TEMPLATES[form], **REWARDS}
    run = played(Agent, [said, "3 and 7"], folder, **keys)
    assert results(run.rollout) == ["3", "7"] and run.rollout.final_turn == "3 and 7" and not run.rollout.forks
    assert run.rollout.turns[0]["content"] == ("" if form == "llama" else "Both.") and not run.warnings
    first, second = (text_of(request.prompt_tokens) for request in run.asked)
    assert '"description": "The other."' in first
    assert second == f"{first}{said}</s><s>tool\n3</s><s>tool\n7</s><s>assistant\n"


def test_another_format_needs_a_response_template(folder):
    keys = {"tools": ["tools.py:add"], "chat_template": TEMPLATES["another"], **REWARDS}
    with pytest.raises(UserError, match="none of the formats"):
        play(Agent, [], folder, **keys)
    with pytest.raises(UserError, match="cannot use the response_template"):
        play(Agent, [], folder, response_template={"fields": {"content": {"content": "prose"}}}, **keys)
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"\[(?P<name>\w+)\]", "close": "[/]", "content": "json", "repeats": True}
    fields = {"tool_calls": calls | {"transform": transform}, "content": {"close": "</s>"}}
    template = {"start_anchor": "<s>assistant\n", "fields": fields}
    rollout = played(Agent, ['[add]{"a": 1, "b": 2}[/]', "3"], folder, response_template=template, **keys).rollout
    assert results(rollout) == ["3"] and rollout.final_turn == "3"


@pytest.mark.parametrize(
    ("said", "words"),
    [
        ("<tool_call>{'name': 1}</tool_call>", "cannot be read"),
        ('<tool_call>{"arguments": {}}</tool_call>', "no name"),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "JSON object"),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', "JSON object"),
        ('<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>', "JSON object"),
        (call_of("subtract"), "the tools are add"),
        (call_of("add", a=1), "missing 1 required"),
        (call_of("add", a=1, b=[]), "unsupported operand"),
    ],
)
def test_a_mistaken_call_gets_a_reply(folder, said, words):
    rollout = played(Agent, [said, "sorry"], folder, tools=["tools.py:add"], **REWARDS).rollout
    assert words in results(rollout)[0] and results(rollout)[0].startswith("{'error': ")
    assert sum(bool(turn.get("is_error")) for turn in rollout.turns) == 1 and rollout.final_turn == "sorry"


@pytest.mark.parametrize("form", ["qwen", "qwen-xml", "llama"])
def test_no_reply_of_the_models_fails_an_episode(folder, form):
    rng = random.Random(form)
    pieces = [
        *[
            "<tool_call>",
            "</tool_call>",
            "<function=add>",
            "</function>",
            "<parameter=a>",
            "</parameter>",
            "<think>",
            "</think>",
        ],
        *[
            "<|python_tag|>",
            "<s>",
            '{"name":',
            '"add"',
            ',"parameters":',
            ',"arguments":',
            "{",
            "}",
            "[",
            "]",
            '"a":',
            "1e999",
            "null",
            ";",
            '"',
            "\\",
            "é",
        ],
        *("\n", "[" * 300, "9" * 200, call_of("add", a=1, b=2), '{"name": "add", "parameters": {"a": 1, "b": 2}}'),
    ]
    keys = {"tools": ["tools.py:add"], "chat_template": TEMPLATES[form], "max_tool_calling_iterations": 2, **REWARDS}
    run = played(Agent, lambda prompt: "".join(rng.choices(pieces, k=rng.randint(0, 8))), folder, size=200, **keys)
    assert sum(any(turn.get("is_error") for turn in rollout.turns or ()) for rollout in run.rollouts) > 5


def test_async_tools_run_at_once_and_iterations_are_limited(folder):
    says = call_of("meet", text="a") + call_of("meet", text="b")
    keys = {"tools": ["tools.py:meet"], "max_tool_calling_iterations": 2, "episode_timeout": 20, **REWARDS}
    run = played(Agent, lambda prompt: says, folder, **keys)
    assert results(run.rollout) == ["a", "b"] * 2 and len(run.asked) == 3


def test_an_outage_in_a_tool_is_not_the_models_mistake(folder):
    rollout = play(Agent, [call_of("broken")], folder, tools=["tools.py:broken"], **REWARDS).rollout
    assert rollout.reward is None and "the sandbox is gone" in rollout.failure


@pytest.mark.parametrize("factory", ["tools.py:Counter", {"count": "tools.py:Counter"}])
def test_each_rollout_has_an_environment_of_its_own(folder, factory):
    def says(prompt):
        return "done" if "tool\n" in prompt else call_of("step", by=1) + call_of("step", by=10)

    run = played(Agent, says, folder, size=2, columns={"start": 5, "environment": "count"}, environment_factory=factory)
    assert [(results(rollout), rollout.reward) for rollout in run.rollouts] == [(["6", "16"], 16)] * 2
    prompt = text_of(run.asked[0].prompt_tokens)
    assert "user\nhi It is at 5.</s>" in prompt and "get_reward" not in prompt and "reset" not in prompt


def test_an_environment_still_scores_an_episode_that_is_cut_off(folder):
    keys = {"columns": {"start": 0}, "environment_factory": "tools.py:Counter", "max_turns": 2}
    rollout = played(Agent, lambda prompt: call_of("step", by=1), folder, **keys).rollout
    assert (rollout.reward, rollout.finish_reason) == (2, "length")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tools": "tools.py:add"}, "rewards is missing"),
        ({"tools": "pyhton", **REWARDS}, "did you mean python"),
        ({"tools": "tools.py:bare", **REWARDS}, "needs type hints"),
        ({"tools": "tools.py:Counter", **REWARDS}, "is no function"),
        ({"tools": "tools.py:add", "raw_prompts": True, **REWARDS}, "need a chat template"),
        ({"tools": "tools.py:add", "response_template": "qwne", **REWARDS}, "did you mean qwen"),
        ({"max_tool_calling_iterations": 2, **REWARDS}, "needs tools"),
        ({"history": "all", **REWARDS}, "keep or template"),
    ],
)
def test_mistaken_keys(folder, keys, words):
    (folder / "rows.jsonl").write_text('{"prompt": "hi"}\n')
    entry = {"agent_type": "DatasetAgent", "agent_args": {"dataset": "rows.jsonl", **keys}}
    (folder / "env.yaml").write_text(json.dumps([entry]))
    with pytest.raises(UserError, match=words):
        load_environments(folder / "env.yaml", Context(TOKENIZER, 999, print))


def test_a_subclass_keeps_names_that_it_has_its_own_use_for():
    class Own(Agent):
        tools: int = 1

        _toolbox = "mine"

        def history(self):
            return self.tools

        def new_episode(self):
            return []

        async def episode(self, episode):
            episode.messages = self.new_episode()
            await episode.generate()
            return self.history()

    assert Own.keys()["tools"] is int and played(Own, ["a"], tools=3).rollout.reward == 3


def test_a_template_that_shows_no_tools_gets_a_warning(folder):
    template = TEMPLATES["qwen"].partition("{% endif %}")[2]
    run = played(Agent, ["a"], folder, tools=["tools.py:add"], chat_template=template, **REWARDS)
    assert len(run.warnings) == 1 and "do not reach the prompt" in run.warnings[0]


async def too_long(episode):
    with contextlib.suppress(ContextTooLong):
        await episode.chat([user("x" * 999)])


async def fails_after_recovering(episode):
    await too_long(episode)
    raise KeyError("a bug")


async def finishes_after_recovering(episode):
    await episode.chat(episode.messages)
    await too_long(episode)
    return 1


async def overflows_beside_another_call(episode):
    async with asyncio.TaskGroup() as tasks:
        for text in ("x" * 999, "y"):
            tasks.create_task(episode.chat([user(text)]))


@pytest.mark.parametrize(
    ("script", "reward", "finish_reason"),
    [
        (fails_after_recovering, None, None),
        (finishes_after_recovering, 1, "stop"),
        (overflows_beside_another_call, -1, "length"),
    ],
)
def test_only_a_want_of_room_that_ends_the_episode_cuts_it_off(script, reward, finish_reason):
    rollout = play(script, lambda prompt: "a", max_length=99, cut_off_reward=-1).rollout
    assert (rollout.reward, rollout.finish_reason, bool(rollout.failure)) == (reward, finish_reason, reward is None)


def test_cut_off_reward_also_holds_when_the_tokens_end_inside_a_turn(folder):
    keys = {"columns": {"start": 7}, "environment_factory": "tools.py:Counter", "max_new_tokens": 5}
    assert played(Agent, ["a long answer"], folder, **keys).rollout.reward == 7
    assert played(Agent, ["a long answer"], folder, cut_off_reward=-1, **keys).rollout.reward == -1


def test_a_discarded_call_is_neither_trained_on_nor_graded():
    async def script(episode):
        await episode.chat(episode.messages)
        await episode.chat([user("again")], max_new_tokens=1)
        episode.discard(-1)

    rollout = played(script, ["right", "wrong"]).rollout
    assert (rollout.final_turn, rollout.finish_reason, rollout.loss_tokens) == ("right", "stop", 6)


@pytest.mark.parametrize(
    ("form", "said", "is_mistaken"),
    [
        ("qwen-xml", "<tool_call><function=add><parameter=a>1</parameter><parameter=b>2</function></tool_call>", True),
        ("qwen-xml", '<tool_call>\n<function=add>\n{"a": 1}', True),
        ("llama", '{"name": "add", "parameters": {"a": ', True),
        ("llama", '{"name": "Alice", "age": 3}', False),
    ],
)
def test_half_a_call_is_a_mistake_and_plain_json_is_none(folder, form, said, is_mistaken):
    keys = {"tools": ["tools.py:add"], "chat_template": TEMPLATES[form], **REWARDS}
    rollout = played(Agent, [said, "sorry"], folder, **keys).rollout
    assert rollout.final_turn == ("sorry" if is_mistaken else said)
    assert not any("tool_calls" in turn for turn in rollout.turns or ())


def test_tools_that_an_episode_would_not_run_are_refused(folder):
    class Wrapping(Agent):
        async def episode(self, episode):
            return await super().episode(episode)

    assert results(played(Wrapping, [call_of("add", a=1, b=2), "3"], folder, tools=["tools.py:add"]).rollout) == ["3"]
    with pytest.raises(UserError, match="would not run these tools"):
        play(too_long, [], folder, tools=["tools.py:add"])


def test_the_python_tool_runs_the_models_code(folder, bubblewrap):
    rollout = played(Agent, [call_of("python", code="print(6 * 7)"), "42"], folder, tools=["python"], **REWARDS).rollout
    assert [result.strip() for result in results(rollout)] == ["42"]
