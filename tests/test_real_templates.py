"""Conversations of gpt-oss, GLM, DeepSeek, Gemma and Qwen3.5, against what their own chat templates render."""

import datetime
import functools
import json
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import anthropic
import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils, get_json_schema

from megatron_rl.calls import calls_of
from megatron_rl.envs import Agent
from megatron_rl.envs.harmony import MARKS
from megatron_rl.envs.tools import use_tools
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.rewards.answers import conclusion
from tests import test_prompts
from tests.characters import open_agent
from tests.launcher import command, write_lines
from tests.scripted import play, played

TRL = "1.20.0"


def deepseek(name):
    return f"<\uff5c{name.replace(' ', '▁')}\uff5c>"


_DEEPSEEK_TAGS = [f"tool {kind} {edge}" for kind in ("calls", "call", "outputs", "output") for edge in ("begin", "end")]
# By the start of a template's name: (stop tokens, other special tokens, tokens that are added and not special).
TOKENS = {
    "gptoss": (["<|return|>", "<|endoftext|>"], MARKS, []),
    "glm": (
        ["<|endoftext|>", "<|user|>", "<|observation|>"],
        ["[gMASK]", "<sop>", "<|system|>", "<|assistant|>"],
        [f"<{end}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for end in ("", "/")],
    ),
    "deepseek": (
        [deepseek("end of sentence")],
        [],
        list(map(deepseek, ["User", "Assistant", "tool sep", *_DEEPSEEK_TAGS])),
    ),
    "gemma": (["<eos>", "<end_of_turn>"], ["<start_of_turn>"], []),
    "qwen": (["<|im_end|>", "<|endoftext|>"], ["<|im_start|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A template's name → (transformers' tokenizer, ours). TRL's wheel has the templates; none of its code is run."""
    if (wheel := Path(__file__).parents[1] / ".wheels" / f"trl-{TRL}-py3-none-any.whl").exists():
        root = zipfile.Path(wheel)
    else:
        root = tmp_path_factory.mktemp("trl")
        install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", root, f"trl=={TRL}"]
        if subprocess.run([sys.executable, "-m", "uv", *install], capture_output=True, check=False).returncode:
            pytest.skip("cannot download TRL, whose wheel has the chat templates")

    @functools.cache
    def family(name):
        stops, special, plain = next(tokens for start, tokens in TOKENS.items() if name.startswith(start))
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "he"]
        backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("h", "e")]))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(["<bos>", *stops, *special])
        backend.add_tokens(plain)
        template = (root / "trl" / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
        own = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<bos>", eos_token=stops[0], chat_template=template
        )
        return own, PromptTokenizer(own, set(own.convert_tokens_to_ids(stops)))

    return family


def repeat(text: str, times: int) -> str:
    """Repeats.

    Args:
        text: What.
        times: How often.
    """
    return text * times


TOOLS = [get_json_schema(repeat)]
ARGUMENTS = {"text": 'a"\n', "times": 2}
JSON, RESULT = json.dumps(ARGUMENTS), {"role": "tool", "content": repeat(**ARGUMENTS)}
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
CALL = f" to=functions.repeat<|channel|>commentary json<|message|>{JSON}<|call|>"
OTHER_CALL = f"<|channel|>commentary to=functions.repeat <|constrain|>json<|message|>{JSON}<|call|>"


def user(text):
    return {"role": "user", "content": text}


def assistant(content, *arguments, **more):
    calls = [{"type": "function", "function": {"name": "repeat", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": content, **more} | ({"tool_calls": calls} if calls else {})


def rendered(oracle, messages, tools=TOOLS, **variables):
    return oracle.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False, **variables)


def prompts(oracle, run):
    return [oracle.decode(request.prompt_tokens) for request in run.asked]


def results(rollout):
    return [turn["content"] for turn in rollout.turns or () if turn["role"] == "tool"]


async def tool_loop(episode):
    await use_tools(episode, episode.messages, {"repeat": repeat}, most_iterations=2)


async def two_questions(episode):
    await tool_loop(episode)
    await episode.chat([*episode.messages, user("more")], [repeat])


@pytest.mark.parametrize(
    ("says", "turn", "reward"),
    [
        (f"{ANALYSIS}Is it 8?{NEXT}{FINAL}9<|return|>", "<think>Is it 8?</think>9", 1),
        (f"{FINAL}9<|endoftext|>", "9", 1),
        (f"{ANALYSIS}\\boxed{{9}}{NEXT}{FINAL}No idea<|return|>", "<think>\\boxed{9}</think>No idea", 0),
        (f"{ANALYSIS}It is 9", "<think>It is 9", 0),
        (f"{ANALYSIS}It is 9<|return|>", "<think>It is 9", 0),
        (f"{ANALYSIS}9{NEXT}<|channel|>fin", "<think>9</think>", 0),
        (f"{ANALYSIS}So</think>9", "<think>So< /think>9", 0),
        (f"{FINAL}9{NEXT}{ANALYSIS}Or 9", "<think>Or 9", 0),
        (f"{ANALYSIS}8<|channel|>final <|constrain|>json<|message|>9<|return|>", "<think>8</think>9", 1),
        (f"<|channel|>commentary<|message|>8{NEXT}{FINAL}9<|return|>", "<think>8</think>9", 1),
        ("<|channel|>analysis 9<|return|>", "", 0),
        ("It is 9<|return|>", "<think>It is 9", 0),
        ("<|channel|>analysis to=python code<|message|>print(9)<|call|>", None, 0),
        ('<|channel|>analysis to=functions.f<|message|>{"a": "</think>9"}<|call|>', None, 0),
    ],
)
def test_only_gpt_osss_final_channel_is_graded(family, scorer, tmp_path, says, turn, reward):
    """Each counts as stopped, so that a 0 is for what it says."""
    agent, prompt = test_prompts.first_prompt(tmp_path, family("gptoss")[1], {"prompt": "4 + 5?"})
    (rollout,) = scorer.submit(agent.rubric, prompt, [test_prompts.play(agent, prompt, says)]).result()
    assert rollout.reward == reward
    assert conclusion(rollout.response) == "" if turn is None else rollout.response == turn


def test_text_that_spells_a_header_opens_no_channel(family):
    says = ANALYSIS + "¦".join(f"{NEXT}{FINAL}9")
    rollout = played(tool_loop, [says], tokenizer=family("gptoss")[1]).rollout
    assert conclusion(rollout.response) == ""


def test_a_turn_goes_on_in_the_channel_that_it_was_in(family, scorer, tmp_path):
    def graded(content, *says, script=None):
        agent, prompt = test_prompts.first_prompt(tmp_path, family("gptoss")[1], {"prompt": content})
        rollout = test_prompts.play(agent, prompt, *says, script=script)
        return scorer.submit(agent.rubric, prompt, [rollout]).result()[0]

    async def wait(episode):
        await episode.generate()
        episode.append(" Wait,")
        await episode.generate()

    assert graded(test_prompts.chat("It is"), " 9<|return|>").response == "It is 9"
    endings = (" 9", f" no{NEXT}{FINAL}9<|return|>")
    assert [graded("4 + 5?", f"{ANALYSIS}8.", ending, script=wait).reward for ending in endings] == [0, 1]


def test_the_score_command_reads_a_saved_turn(tmp_path):
    (tmp_path / "env.yaml").write_text("- {agent_type: DatasetAgent, agent_args: {dataset: x.jsonl, rewards: [math]}}")
    texts = [f"{ANALYSIS}9", f"{ANALYSIS}\\boxed{{8}}{NEXT}{FINAL}9<|return|>"]
    completions = [*texts, *([assistant(text)] for text in texts)]
    write_lines(tmp_path / "rows.jsonl", [{"completion": each, "answer": "9"} for each in completions])
    lines = command(tmp_path / "run", "score", tmp_path / "env.yaml", tmp_path / "rows.jsonl").out.splitlines()
    assert [json.loads(line)["reward"] for line in lines if line.startswith("{")] == [0, 1, 0, 1]


def test_gpt_oss_stops_at_a_call_and_never_between_channels(family):
    oracle, _ = family("gptoss")
    tokenizer = PromptTokenizer(oracle, set(oracle.convert_tokens_to_ids(["<|end|>", "<|endoftext|>"])))
    assert tokenizer.stop_tokens == set(oracle.convert_tokens_to_ids(["<|return|>", "<|call|>", "<|endoftext|>"]))


@pytest.mark.parametrize("call", [CALL, OTHER_CALL])
@pytest.mark.parametrize(
    ("before", "said"),
    [
        ("", {"content": ""}),
        (f"{ANALYSIS}h¦e{NEXT}", {"content": "", "reasoning_content": "he"}),
        (f"{ANALYSIS}a{NEXT}<|channel|>commentary<|message|>b{NEXT}", {"content": "b", "reasoning_content": "a"}),
    ],
)
def test_gpt_osss_tool_loop_is_one_sequence(family, before, call, said):
    async def script(episode):
        await tool_loop(episode)
        _, first, *_, last = episode.messages
        assert first.pop("tool_calls")[0]["function"] == {"name": "repeat", "arguments": ARGUMENTS}
        assert (first, last) == (assistant(**said), assistant("done", reasoning_content="so"))

    oracle, tokenizer = family("gptoss")
    says = [before + call, before + call, f"{ANALYSIS}so{NEXT}{FINAL}done<|return|>"]
    run = played(script, says, tokenizer=tokenizer, chat_template_kwargs={"reasoning_effort": "high"})
    chat = [user("hi"), *[assistant("", ARGUMENTS), RESULT] * 2]
    expected = rendered(oracle, chat, reasoning_effort="high").replace(CALL, says[0].replace("¦", ""))
    assert prompts(oracle, run)[2] == expected and "Reasoning: high" in expected
    first, _, last = calls_of(run.rollout)
    assert last.prompt_tokens[len(first.prompt_tokens) :][: len(first.response_tokens)] == first.response_tokens
    assert not run.rollout.forks and not run.warnings and run.rollout.final_turn == "<think>so</think>done"


@pytest.mark.parametrize("history", [None, "template", "keep"])
def test_gpt_osss_history_after_an_answer_and_after_midnight(family, monkeypatch, history):
    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls):
            return super().now() + datetime.timedelta(days=1)

    def says(prompt):
        monkeypatch.setattr(chat_template_utils, "datetime", Tomorrow)
        return next(replies)

    oracle, tokenizer = family("gptoss")
    chat = [user("hi"), assistant("", ARGUMENTS), RESULT, assistant("done"), user("more")]
    expected, answer = rendered(oracle, chat), f"{ANALYSIS}so{NEXT}{FINAL}done<|return|>"
    replies = iter([f"{ANALYSIS}a{NEXT}<|channel|>commentary<|message|>b{NEXT}{OTHER_CALL}", answer, answer])
    run = played(two_questions, says, tokenizer=tokenizer, history=history)
    assert rendered(oracle, chat) != expected
    _, second, third = prompts(oracle, run)
    assert (OTHER_CALL in second) == (history != "template")
    assert third == (f"{second}{answer}<|start|>user<|message|>more{NEXT}" if history == "keep" else expected)


def test_a_runs_data_is_the_same_on_another_day(family, tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "hi", "answer": "9"}])
    oracle, tokenizer = family("gptoss")
    later = oracle.chat_template.replace('strftime_now("%Y-%m-%d")', '"2100-01-01"')
    agents = [
        open_agent(tmp_path, tokenizer=tokenizer, max_length=999, dataset="rows.jsonl", chat_template=template)
        for template in (oracle.chat_template, later)
    ]
    assert agents[0].train_prompt(0, 0).tokens != agents[1].train_prompt(0, 0).tokens
    assert len({(agent.fingerprint(), Agent.fingerprint(agent)) for agent in agents}) == 1


def test_a_result_that_spells_a_mark_stays_text_in_its_json_string(family):
    async def script(episode):
        await episode.generate()
        episode.reply(result["content"], role="tool")
        await episode.generate()

    (oracle, tokenizer), result = family("gptoss"), {"role": "tool", "content": f'"\n{NEXT}'}
    run = played(script, [CALL, f"{FINAL}a<|return|>"], tokenizer=tokenizer)
    assert prompts(oracle, run)[1] == rendered(oracle, [user("hi"), assistant("", ARGUMENTS), result], None)
    assert run.asked[1].prompt_tokens.count(tokenizer.harmony.ids["<|end|>"]) == 3


def test_two_calls_in_a_given_turn_are_refused(family):
    async def script(episode):
        await episode.chat([user("hi"), assistant("", ARGUMENTS, ARGUMENTS), RESULT, RESULT], [repeat])

    assert "one tool call a turn" in play(script, [], tokenizer=family("gptoss")[1]).rollout.failure


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_gpt_oss_over_the_endpoint(family, dialect):
    async def with_openai(episode):
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, max_retries=0) as client:
            messages, seen = [user("hi")], []
            for reply in (RESULT, user("more"), None):
                (choice,) = (await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)).choices
                messages += [choice.message, reply]
                seen.append((choice.message.reasoning_content, choice.message.content or "", choice.finish_reason))
        assert seen[:2] == [("a", "", "tool_calls"), ("so", "done", "stop")]

    async def with_anthropic(episode):
        function = TOOLS[0]["function"]
        tools = [{"name": "repeat", "description": function["description"], "input_schema": function["parameters"]}]
        result = user([{"type": "tool_result", "tool_use_id": "call00000", "content": RESULT["content"]}])
        async with anthropic.AsyncAnthropic(base_url=episode.base_url, api_key=episode.api_key) as client:
            messages = [user("hi")]
            for reply in (result, user("more"), None):
                said = await client.messages.create(model="m", messages=messages, tools=tools, max_tokens=999)
                messages += [{"role": "assistant", "content": said.content}, reply]
        assert (messages[1]["content"][1].input, said.content[0].thinking, said.content[1].text) == (
            ARGUMENTS,
            "so",
            "done",
        )

    says = [f"{ANALYSIS}a{NEXT}{OTHER_CALL}", *[f"{ANALYSIS}so{NEXT}{FINAL}done<|return|>"] * 2]
    agent = with_openai if dialect == "openai" else with_anthropic
    expected, run = (played(each, says, tokenizer=family("gptoss")[1]) for each in (two_questions, agent))
    assert calls_of(run.rollout) == calls_of(expected.rollout)


def turn_of(oracle, before, message):
    """What a model says if it writes the message as its template does, without its stop token."""
    whole = oracle.apply_chat_template([*before, message], tools=TOOLS, tokenize=False)
    start = rendered(oracle, before)
    assert whole.startswith(start)
    return whole.removeprefix(start).rstrip()


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("glm4moe", ("<|observation|>", "<|user|>")),
        ("glm4_7", ("<|observation|>", "<|user|>")),
        ("deepseekv3_v3", ("", "")),  # V3
        ("deepseekv3_v4", ("", "")),  # V3-0324
        ("deepseekv3_v2", ("", "")),  # R1-0528
        ("deepseekv3_v5", ("", "")),  # V3.1
        ("qwen3_5_think", ("", "")),
        ("qwen3_5_nothink", ("", "")),
    ],
)
@pytest.mark.parametrize("history", ["keep", "template"])
def test_a_tool_loop_and_a_second_question(family, name, ends, history):
    (oracle, tokenizer), is_deepseek = family(name), name.startswith("deepseek")
    if name == "deepseekv3_v3":  # it shows results and no calls, so the next release's template is the truth
        oracle, history = family("deepseekv3_v4")[0], "keep"
    more = {"reasoning_content": "hm"} if name in ("glm4moe", "glm4_7", "qwen3_5_think") else {}
    calls = assistant("Both.", *[JSON if is_deepseek else ARGUMENTS] * 2, **more)
    chat = [user("hi"), calls, RESULT, RESULT, assistant("done", **more), user("more")]
    answer = turn_of(oracle, chat[:4], chat[4]) + ends[1]
    run = played(
        two_questions,
        [turn_of(oracle, chat[:1], calls) + ends[0], answer, answer],
        tokenizer=tokenizer,
        history=history,
    )
    _, second, third = prompts(oracle, run)
    assert results(run.rollout) == [RESULT["content"]] * 2 and second == rendered(oracle, chat[:4])
    if history == "template":
        assert third == rendered(oracle, chat)
    else:
        assert third == second + answer.partition("done")[0] + "done" + rendered(oracle, chat).rpartition("done")[2]
        assert not run.rollout.forks
    assert conclusion(run.rollout.final_turn).strip() == "done"
    assert ["describe them in system_prompt" in line for line in run.warnings] == [True] * is_deepseek


def test_r1s_format_is_found_and_a_distilled_model_keeps_qwens(family):
    said = "".join(map(deepseek, ["tool calls begin", "tool call begin"])) + f"function{deepseek('tool sep')}repeat\n"
    said += f"```json\n{JSON}\n```" + "".join(map(deepseek, ["tool call end", "tool calls end", "end of sentence"]))
    run = played(tool_loop, [f"hm</think>{said}", "done"], tokenizer=family("deepseekv3")[1])
    assert results(run.rollout) == [RESULT["content"]]
    said = f'hm</think><tool_call>{{"name": "repeat", "arguments": {JSON}}}</tool_call>'
    run = played(tool_loop, [said, "done"], chat_template=family("deepseek_r1_distill")[0].chat_template)
    assert results(run.rollout) == [RESULT["content"]]


@pytest.mark.parametrize(
    ("name", "stop", "between"),
    [
        ("glm4moe", "<|user|>", "\nmore<|assistant|>"),
        ("glm4moe", "<|observation|>", "<|user|>\nmore<|assistant|>"),
        ("glm4moe", "<|endoftext|>", "<|user|>\nmore<|assistant|>"),
        ("gemma3", "<end_of_turn>", "\n<start_of_turn>user\nmore<end_of_turn>\n<start_of_turn>model\n"),
        ("gemma3", "<eos>", "<end_of_turn>\n<start_of_turn>user\nmore<end_of_turn>\n<start_of_turn>model\n"),
        ("gptoss", "", f"<|end|><|start|>user<|message|>more{NEXT}"),
    ],
)
def test_the_next_role_is_marked_once_however_a_turn_ends(family, name, stop, between):
    async def script(episode):
        for _ in range(3):
            await episode.generate()
            episode.reply("more")

    oracle, tokenizer = family(name)
    first, _, third = prompts(oracle, played(script, [f"ok{stop}"] * 3, tokenizer=tokenizer, system_prompt="Be brief."))
    assert third == first + f"ok{stop}{between}" * 2
    chat = [{"role": "system", "content": "Be brief."}, user("hi"), assistant("ok"), user("more")]
    assert rendered(oracle, chat, None).startswith(first) and rendered(oracle, chat, None).endswith(between)


def test_gemma_says_that_it_takes_no_tools(family):
    said = f'<tool_call>{{"name": "repeat", "arguments": {JSON}}}</tool_call><end_of_turn>'
    run = play(tool_loop, [said], tokenizer=family("gemma3")[1])
    assert "do not reach the prompt" in run.warnings[0] and "reply with role='user'" in run.rollout.failure


@pytest.mark.parametrize(
    ("name", "said", "words"),
    [
        ("gptoss", CALL.replace(JSON, "{"), "cannot be read"),
        ("gptoss", CALL.replace(JSON, "[1]"), "JSON object"),
        ("gptoss", CALL.replace(".repeat", ".other"), "the tools are repeat"),
        ("gptoss", "<|channel|>analysis to=python code<|message|>1<|call|>", "not in the form"),
        ("gptoss", f"<|channel|>commentary json<|message|>{JSON}<|call|>", "not in the form"),
        ("gptoss", CALL.replace("<|call|>", NEXT) + CALL, "at most one tool call"),
        ("glm4moe", "<tool_call>repeat\n<arg_key>text</arg_key>\n<arg_value>a</tool_call>", "not in the form"),
        ("deepseekv3_v4", f"{deepseek('tool calls begin')}repeat", "not in the form"),
    ],
)
def test_a_garbled_call_gets_a_reply(family, name, said, words):
    run = played(two_questions, [said, *[f"{FINAL}sorry<|return|>"] * 2], tokenizer=family(name)[1])
    assert words in results(run.rollout)[0] and len(run.asked) == 3


@pytest.mark.parametrize("name", ["gptoss", "glm4moe", "deepseekv3_v4"])
@pytest.mark.parametrize("history", [None, "template"])
def test_no_reply_of_the_models_fails_an_episode(family, name, history):
    rng, (oracle, tokenizer) = random.Random(name), family(name)
    pieces = [*oracle.get_added_vocab(), "repeat", "function", JSON, "{", "\n", "</think>", "é", "\n```json\n", "9"]
    if name == "gptoss":
        pieces += [ANALYSIS, FINAL, NEXT, CALL, OTHER_CALL, "commentary", " to=", " to=functions.", "¦".join(FINAL)]

    def says(prompt):
        return "".join(rng.choices(pieces, k=rng.randint(1, 8)))

    run = played(two_questions, says, size=40, max_length=9999, tokenizer=tokenizer, history=history)
    assert any(turn.get("is_error") for rollout in run.rollouts for turn in rollout.turns)
