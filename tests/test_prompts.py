"""Prompts against transformers' `apply_chat_template`, and what rewards see of the assistant's turn."""

import asyncio
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from megatron_rl.envs.episode import Budget, Episode
from megatron_rl.errors import UserError
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.rollout import Completion
from tests.characters import epoch, open_agent
from tests.launcher import write_lines

HISTORY = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools|tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}{% if 'name' in m %} {{ m.name }}{% endif %}{{ '\\n' }}CONTENT"
    "{% for call in m.tool_calls %}{{ call|tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\nOPENING{% endif %}"
)


def template(content="{{ m.content or '' }}", opening=""):
    return HISTORY.replace("CONTENT", content).replace("OPENING", opening)


TEMPLATES = {
    "plain": template(),
    "trimming": template("{{ (m.content or '')|trim }}"),
    "opens its reasoning": template(opening="<think>\n"),
    "thinks on request": template(
        "{% if loop.last and m.role == 'assistant' and '<think>' not in m.content %}<think></think>{% endif %}"
        "{{ m.content or '' }}",
        "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}",
    ),
}


def make_tokenizer(chat=TEMPLATES["plain"], special=(), stops=("<|end|>",), around="<|bos|> $A"):
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|bos|>", "<|end|>", "<|turn|>", *special])
    backend.post_processor = processors.TemplateProcessing(around, special_tokens=[("<|bos|>", 256), ("<|end|>", 257)])
    own = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|end|>", chat_template=chat
    )
    return own, PromptTokenizer(own, set(own.convert_tokens_to_ids(list(stops))))


def random_row(rng):
    """Keys keep one order and one type from row to row, since a Parquet column cannot hold more."""

    def words():
        return "".join(rng.choices(["so", " ", "\n", "é", "7", "{x}", "\\boxed{", '"'], k=4)) + rng.choice(["a", "a "])

    def some(mapping):
        return {key: value for key, value in mapping.items() if rng.random() < 0.6} or dict([*mapping.items()][:1])

    messages = [{"role": "system", "content": words()}] * rng.randrange(2) + [{"role": "user", "content": words()}]
    for _ in range(rng.randrange(3)):
        call = {"function": {"arguments": some({"a": 1, "b": words(), "c": {"d": [True]}}), "name": "f"}}
        said = rng.choice([{}, {"content": None}, {"content": ""}, {"content": words()}])
        messages += [{"role": "assistant", **said, "tool_calls": [call]}]
        messages += [{"role": "tool", "content": words(), **rng.choice([{}, {"name": "f"}])}]
    if rng.random() < 0.4:
        messages.append({"role": "assistant", "content": rng.choice(["", "<think>\n"]) + words()})
    schema = {"name": "f", "parameters": {"properties": some({name: {"type": "string"} for name in "abc"})}}
    row = {"prompt": messages, "answer": "1", "tools": [{"function": schema}] if rng.random() < 0.5 else None}
    return row | {"chat_template_kwargs": rng.choice([None, {"enable_thinking": False}, {"enable_thinking": True}])}


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("form", ["jsonl", "parquet", "parquet with JSON text"])
def test_a_prompt_is_what_transformers_renders_for_its_row(tmp_path, name, form):
    rng, (oracle, tokenizer) = random.Random(f"{name} {form}"), make_tokenizer(TEMPLATES[name])
    # The first row has every key, and so gives them their order in a Parquet file.
    rows = [random_row(type("Full", (random.Random,), {"random": lambda self: 0.3})())]
    rows += [random_row(rng) for _ in range(150)]
    path = tmp_path / f"rows.{form.split()[0]}"
    if form == "jsonl":
        write_lines(path, [{key: value for key, value in row.items() if value is not None} for row in rows])
    else:
        texts = ("prompt", "tools", "chat_template_kwargs") if "text" in form else ()
        stored = [row | {key: row[key] and json.dumps(row[key]) for key in texts} for row in rows]
        pq.write_table(pa.Table.from_pylist(stored), path)
    said = []
    prompts = epoch(open_agent(tmp_path, max_length=9999, tokenizer=tokenizer, dataset=path, warnings=said))
    for row, prompt in zip(rows, prompts, strict=True):
        goes_on = row["prompt"][-1]["role"] == "assistant"
        options = {"continue_final_message": goes_on, "add_generation_prompt": not goes_on, "tools": row["tools"]}
        expected = oracle.apply_chat_template(row["prompt"], **options, **row["chat_template_kwargs"] or {})
        assert prompt.tokens == expected["input_ids"], (row, oracle.decode(prompt.tokens))
        assert oracle.decode(prompt.tokens).endswith(prompt.opening)
    assert not [line for line in said if "closes the reasoning" not in line]


def first_prompt(folder, tokenizer, row, **keys):
    write_lines(folder / "rows.jsonl", [{"answer": "9"} | row])
    agent = open_agent(folder, tokenizer=tokenizer, dataset="rows.jsonl", **keys)
    return agent, agent.train_prompt(0, 0)


def play(agent, prompt, *turns, script=None):
    tokenizer, turns = agent.prompting.tokenizer, list(turns)

    async def sample(tokens, limit, stop):
        said = tokenizer.encode_piece(turns.pop(0), special=True)
        return Completion(0, said, [-1.0] * len(said), "stop")

    episode = Episode(prompt, agent.prompting, sample, Budget(999))
    assert asyncio.run(episode.play(script or agent.episode)) is None
    return episode.rollout


def chat(prefill=None):
    return [{"role": "user", "content": "4 + 5?"}, *([{"role": "assistant", "content": prefill}] if prefill else [])]


@pytest.mark.parametrize("special", [(), ("<think>", "</think>", "<answer>", "</answer>")])
@pytest.mark.parametrize(
    ("name", "prompt", "says", "turn", "reward"),
    [
        ("opens its reasoning", chat(), r"Maybe \boxed{9}", "<think>\nMaybe \\boxed{9}", 0),
        ("opens its reasoning", "4 + 5?", r"So.</think>\boxed{9}", "<think>\nSo.</think>\\boxed{9}", 1),
        ("opens its reasoning", chat("<think>\nFirst,"), " 9", "<think>\nFirst, 9", 0),
        ("thinks on request", chat("It is"), " 9", "It is 9", 1),
        ("plain", "Use <think> tags. 4 + 5?", "9", "9", 1),
        ("plain", chat("<answer>"), "9</answer> of 10", "<answer>9</answer> of 10", 1),
        ("plain", chat("\\boxed{"), "2x+9}", "\\boxed{2x+9}", 0),
        ("plain", chat(), r"<think>\boxed{9}</think><|turn|>No idea", r"<think>\boxed{9}</think>No idea", 0),
    ],
)
def test_rewards_see_the_whole_turn(scorer, tmp_path, special, name, prompt, says, turn, reward):
    agent, prompt = first_prompt(tmp_path, make_tokenizer(TEMPLATES[name], special)[1], {"prompt": prompt})
    (rollout,) = scorer.submit(agent.rubric, prompt, [play(agent, prompt, f"{says}<|end|>")]).result()
    assert (rollout.response, rollout.reward) == (turn, reward)


def test_a_prefill_that_the_template_would_drop_gets_one_tag(tmp_path):
    dropping = template("{{ m.content.split('</think>')[-1] }}", "<think>\n")
    _, prompt = first_prompt(
        tmp_path, (tokenizer := make_tokenizer(dropping)[1]), {"prompt": chat("<think>a</think>b")}
    )
    assert tokenizer.decode(prompt.tokens).endswith("assistant\n<think>a</think>b")
    assert prompt.opening == "<think>a</think>b"


def test_sentencepiece_keeps_the_space_after_a_prefill(tmp_path):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", "▁It", "▁is", "▁9"])}, unk_token="?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    own = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template="{% for m in messages %} {{ m.content }}{% endfor %}"
    )
    agent, prompt = first_prompt(tmp_path, PromptTokenizer(own, set()), {"prompt": chat("It is")})
    assert play(agent, prompt, " 9").response == "It is 9"


def test_reasoning_stays_open_in_later_turns(scorer, tmp_path):
    agent, prompt = first_prompt(tmp_path, make_tokenizer(TEMPLATES["opens its reasoning"])[1], {"prompt": "4 + 5?"})

    def reward(between, *turns):
        async def script(episode):
            await episode.generate()
            getattr(episode, between)("go on")
            await episode.generate()

        return scorer.submit(agent.rubric, prompt, [play(agent, prompt, *turns, script=script)]).result()[0].reward

    assert [reward("reply", "</think>8", second) for second in ("9", "</think>9")] == [0, 1]
    assert [reward("append", first, "9") for first in ("hm", "</think>")] == [0, 1]


def test_a_raw_prompt_that_opens_the_reasoning(scorer, tmp_path):
    """A function for such prompts puts the tag back itself, so its `completions` must not have it."""
    (tmp_path / "r.py").write_text("def bare(completions):\n    return [float(completions == ['9'])]")
    keys = {"raw_prompts": True, "rewards": ["math", "r.py:bare"]}
    agent, prompt = first_prompt(tmp_path, make_tokenizer()[1], {"prompt": "4 + 5?\nA: <think>\n"}, **keys)
    assert scorer.submit(agent.rubric, prompt, [play(agent, prompt, "9")]).result()[0].rewards == {"math": 0, "bare": 1}


@pytest.mark.parametrize("around", ["<|bos|> $A", "<|bos|> $A <|end|>"])
@pytest.mark.parametrize("text", ["hi", "<|bos|>hi"])
def test_a_raw_prompt_has_one_bos_and_no_eos(tmp_path, around, text):
    tokenizer = make_tokenizer(around=around)[1]
    _, prompt = first_prompt(tmp_path, tokenizer, {"prompt": text}, raw_prompts=True)
    assert tokenizer.decode(prompt.tokens, special=True) == "<|bos|>hi"


TOOLS = [{"name": "f"}]


@pytest.mark.parametrize(
    ("row", "keys", "warning"),
    [
        ({"prompt": "<|turn|>user\nhi<|end|>\n<|turn|>assistant\n"}, {}, "line 1 is in the chat template already"),
        ({"prompt": "hi", "tools": TOOLS}, {"chat_template": "{{ messages[0].content }}"}, "do not reach the prompt"),
        ({"prompt": "hi", "tools": TOOLS}, {"raw_prompts": True}, "do not reach the prompt"),
        ({"prompt": chat("So")}, {"chat_template": TEMPLATES["thinks on request"]}, "closes the reasoning before"),
        ({"prompt": "hi", "tools": ["hammer"]}, {}, "only the rewards get them"),
        ({"prompt": "hi", "chat_template_kwargs": {"a": 1}}, {"raw_prompts": True}, "has no effect"),
    ],
)
def test_what_cannot_be_as_meant_is_named(tmp_path, row, keys, warning):
    first_prompt(tmp_path, make_tokenizer(TEMPLATES["opens its reasoning"])[1], row, warnings=(said := []), **keys)
    assert len(said) == 1 and warning in said[0]


def test_tools_that_only_a_late_row_has(tmp_path):
    rows = [{"prompt": "hi", "answer": 1}] * 300
    write_lines(tmp_path / "rows.jsonl", [*rows, rows[0] | {"tools": TOOLS}])
    tokenizer = make_tokenizer()[1]
    assert '[{"name": "f"}]' in tokenizer.decode(
        epoch(open_agent(tmp_path, tokenizer=tokenizer, dataset="rows.jsonl"))[-1].tokens
    )
    with pytest.raises(UserError, match="line 1: 'tools' is not valid JSON"):
        first_prompt(tmp_path, tokenizer, {"prompt": "hi", "tools": '[{"name": '})


async def calls_a_tool(episode):
    await episode.generate()
    episode.reply("6", role="tool")
    await episode.generate()


@pytest.mark.parametrize(("stop", "ending"), [("<|eom_id|>", "<|eom_id|>"), ("<|endoftext|>", "<|endoftext|><|end|>")])
def test_a_turn_that_the_model_ended_is_not_ended_again(tmp_path, stop, ending):
    tokenizer = make_tokenizer(special=[stop], stops=["<|end|>", stop])[1]
    rollout = play(*first_prompt(tmp_path, tokenizer, {"prompt": "hi"}), f"f(){stop}", "6", script=calls_a_tool)
    assert tokenizer.decode(rollout.response_tokens, special=True).startswith(f"f(){ending}\n<|turn|>tool\n6")


def test_a_template_that_demands_a_calls_id_gets_one(tmp_path):
    demand = (
        "{% if m.role == 'tool' %}{% if m.tool_call_id is not defined or m.tool_call_id|length != 9 %}"
        "{{ raise_exception('ids have nine characters') }}{% endif %}{{ m.tool_call_id }}:{% endif %}{{ m.content }}"
    )
    tokenizer = make_tokenizer(template(demand))[1]
    rollout = play(*first_prompt(tmp_path, tokenizer, {"prompt": "hi"}), "f()<|end|>", "6", script=calls_a_tool)
    assert "tool\ncall00000:6" in tokenizer.decode(rollout.response_tokens)


def test_a_huge_reply_is_tokenised_only_as_far_as_the_room_goes(tmp_path, monkeypatch):
    async def script(episode):
        await episode.generate()
        episode.reply("word " * 2_000_000)
        await episode.generate()

    oracle, tokenizer = make_tokenizer()
    agent, prompt = first_prompt(tmp_path, tokenizer, {"prompt": "hi"}, max_length=131_072)
    encode, seen = oracle.encode, []
    monkeypatch.setattr(oracle, "encode", lambda text, **options: seen.append(len(text)) or encode(text, **options))
    assert play(agent, prompt, "f()<|end|>", script=script).finish_reason == "length"
    assert sum(seen) < 200_000
