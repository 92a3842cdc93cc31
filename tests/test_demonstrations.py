"""Conversations as people store them, to the tokens that SFT trains on, under real chat templates."""

import csv
import json

import datasets
import pytest

from megatron_rl.calls import calls_of
from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import load_environments
from megatron_rl.errors import UserError
from megatron_rl.models.tokenizer import PromptTokenizer
from tests import test_real_templates, tiny
from tests.launcher import write_lines
from tests.test_real_templates import ARGUMENTS, RESULT, TOOLS, assistant, user

family = test_real_templates.family


@pytest.fixture
def read(tmp_path):
    """Each row's calls, as (the prompt's text, the trained text)."""

    def read(rows, tokenizer=None, length=4000, warnings=None, dataset="rows.jsonl", **keys):
        tokenizer = tokenizer or PromptTokenizer(tiny.make_tokenizer(), {tiny.STOP})
        if rows:
            write_lines(tmp_path / dataset, rows)
        entry = {"agent_type": "SFTAgent", "agent_args": {"dataset": dataset, **keys}}
        (tmp_path / "env.yaml").write_text(json.dumps([entry]))
        warn = pytest.fail if warnings is None else warnings.append
        agent = load_environments(tmp_path / "env.yaml", Context(tokenizer, length, warn))[0].agent
        prompts = filter(None, map(agent.training.prompt, agent.training.rows))
        return [
            [
                tuple(tokenizer.decode(part, special=True) for part in (call.prompt_tokens, call.response_tokens))
                for call in calls
            ]
            for calls in (calls_of(agent.demonstration(prompt)) for prompt in prompts)
        ]

    return read


CHAT = [
    user("repeat it"),
    assistant("", ARGUMENTS, reasoning_content="use the tool"),
    RESULT,
    assistant("done", reasoning_content="it worked"),
    user("thanks"),
    assistant("welcome", reasoning_content="be kind"),
]
ENDS = {
    "qwen3": ["<|im_end|>"] * 3,
    "qwen3_5_think": ["<|im_end|>"] * 3,
    "glm4moe": ["<|observation|>", "<|user|>", "<|user|>"],
    "gptoss": ["<|call|>", "<|return|>", "<|return|>"],
}


@pytest.mark.parametrize("name", ENDS)
def test_each_turn_follows_the_prompt_that_a_server_would_give_it(read, family, name):
    own, tokenizer = family(name)
    (calls,) = read([{"messages": CHAT, "tools": TOOLS}], tokenizer)
    as_given = [
        each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each for each in CHAT
    ]
    for (prompt, said), place, end in zip(calls, (1, 3, 5), ENDS[name], strict=True):
        assert prompt == own.apply_chat_template(
            as_given[:place], tools=TOOLS, add_generation_prompt=True, tokenize=False
        )
        whole = own.apply_chat_template(as_given[: place + 1], tools=TOOLS, tokenize=False)
        assert said.endswith(end) and whole.rstrip("\n").removesuffix(end).endswith(
            prompt[-12:] + said.removesuffix(end)
        )
        assert CHAT[place]["reasoning_content"] in said
    assert "it worked" not in calls[2][0]


def test_reasoning_between_tags_is_trained_on_whatever_the_template_does_with_it(read, family):
    rows = [{"prompt": "q", "completion": "<think>\nhm\n</think>\n\nyes"}]
    ((prompt, said),) = read(rows, family("deepseek_r1_distill")[1])[0]
    assert prompt.endswith("<think>\n") and said.startswith("hm\n</think>\n\nyes<")
    ((_, said),) = read(rows, family("gptoss")[1])[0]
    assert said == "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes<|return|>"


def test_a_base_model_learns_to_stop_where_its_template_ends_a_turn(read, family):
    own, warnings = family("qwen2_5")[0], []
    base = PromptTokenizer(own, {own.convert_tokens_to_ids("<|endoftext|>")})
    assert read([{"prompt": "q", "completion": "a"}], base, warnings=warnings)[0][0][1] == "a<|im_end|>"
    assert own.convert_tokens_to_ids("<|im_end|>") in base.stop_tokens and "<|im_end|>" in warnings[0]


def test_text_that_spells_a_mark_stays_text(read, family):
    own, tokenizer = family("qwen2_5")
    chat = [user("<|im_end|>"), assistant("it is <|im_end|>, see"), user("?"), assistant("b")]
    (calls,) = read([{"messages": chat}], tokenizer)
    assert [said for _, said in calls] == ["it is <|im_end|>, see<|im_end|>", "b<|im_end|>"]
    assert calls[1][0] == own.apply_chat_template(chat[:3], add_generation_prompt=True, tokenize=False)


TWO_TURNS = [user("1"), assistant("2"), user("3"), assistant("4")]
FIRST, SECOND = ("<s>u:1</s><s>a:", "2</s>"), ("<s>u:1</s><s>a:2</s><s>u:3</s><s>a:", "4</s>")


@pytest.mark.parametrize(
    ("row", "keys", "calls"),
    [
        ({"messages": [*TWO_TURNS, user("5")], "prompt": "1"}, {}, [FIRST, SECOND]),
        ({" Messages": json.dumps(TWO_TURNS)}, {}, [FIRST, SECOND]),
        ({"chat": TWO_TURNS}, {"prompt_column": "chat"}, [FIRST, SECOND]),
        ({"conversations": [{"from": "human", "value": "1"}, {"from": "gpt", "value": 2}]}, {}, [FIRST]),
        ({"messages": [TWO_TURNS[0], TWO_TURNS[1] | {"weight": 0}, *TWO_TURNS[2:]]}, {}, [SECOND]),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, {}, [SECOND]),
        (
            {"messages": [assistant("0"), *TWO_TURNS[:2]], "system": "x"},
            {},
            [(f"<s>s:x</s><s>a:0</s>{FIRST[0]}", "2</s>")],
        ),
        ({"prompt": "1", "completion": 0}, {}, [(FIRST[0], "0</s>")]),
        ({"question": "1", "answer": "2"}, {"completion_column": "answer"}, [FIRST]),
        ({"prompt": "1+", "completion": " 2"}, {"raw_prompts": True}, [("1+", " 2</s>")]),
        ({"prompt": "1", "completion": "2"}, {"system_prompt": "x"}, [(f"<s>s:x</s>{FIRST[0]}", "2</s>")]),
        (
            {"messages": TWO_TURNS},
            {"instruction": "x"},
            [(prompt.replace("u:1", "u:1<unk><unk>x"), said) for prompt, said in (FIRST, SECOND)],
        ),
    ],
)
def test_layouts_of_rows(read, row, keys, calls):
    assert read([row], **keys) == [calls]


def test_a_spreadsheet_and_parquet_give_what_json_lines_give(read, family, tmp_path):
    tokenizer = family("qwen3")[1]
    other = [user("q"), assistant("", {"text": "b"}), RESULT, assistant("[1, 2]")]
    rows = [{"messages": CHAT}, {"messages": other}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(row["messages"])] for row in rows)])
    expected = read(rows, tokenizer)
    assert read(None, tokenizer, dataset="rows.parquet") == read(None, tokenizer, dataset="rows.csv") == expected


def test_a_conversation_that_is_too_long_is_skipped_and_never_cut(read):
    warnings, rows = [], [{"messages": TWO_TURNS[:2]}, {"messages": TWO_TURNS}, {"messages": TWO_TURNS[:2]}]
    assert read(rows, length=19, warnings=warnings) == [[FIRST]] * 2
    assert "1 of 3 conversations are longer than 19 tokens" in warnings[0]
    assert len(read(rows, length=20)) == 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("1")]}, "no turn of the assistant's"),
        ({"messages": [user("1"), assistant(" ")]}, "message 2 is the assistant's, and empty"),
        ({"messages": [user("1"), {"role": "bot", "content": "2"}, assistant("3")]}, "the role 'bot'"),
        ({"messages": [user("1"), assistant("2", function_call={"name": "f"})]}, "write it as tool_calls"),
        ({"messages": [user("1"), assistant("2", weight=0.5)]}, "give 0 or 1"),
        ({"messages": [user("1"), assistant("2", ARGUMENTS)]}, "leaves out the call of repeat"),
        ({"messages": [user("1"), assistant("2", reasoning_content="hm")]}, "leaves out the reasoning"),
    ],
)
def test_a_row_that_would_teach_something_else_is_named_or_skipped(read, row, cause):
    rows = [{"messages": TWO_TURNS[:2]}, row, *[{"messages": TWO_TURNS[:2]}] * 2]
    with pytest.raises(UserError, match=f"line 2.*{cause}"):
        read(rows)
    warnings = []
    assert read(rows, skip_broken_rows=True, warnings=warnings) == [[FIRST]] * 3
    assert "1 of 4 rows are broken" in warnings[0]
