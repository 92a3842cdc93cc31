"""Datasets: formats, layouts, files as people save them, broken rows, over-long prompts and size."""

import csv
import gzip
import io
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import datasets
import pytest

from megatron_rl.envs import split, text_files
from megatron_rl.errors import UserError
from tests.characters import epoch, open_agent, text
from tests.launcher import write_lines

# The answers are those that the `datasets` library's readers change.
ANSWERS = ["007", "1e3", "None", "2020-01-01", "1.10", "12345678901234567890123"]
ROWS = [{"question": f'café {n}, "so";\nthen\u2028more', "answer": answer} for n, answer in enumerate(ANSWERS)]


def as_csv(rows, delimiter=",", header=None):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
        [header or rows[0], *(r.values() for r in rows)]
    )
    return file.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(folder, name, content=None, **keys):
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(prompt.content, prompt.gold) for prompt in epoch(open_agent(folder, dataset=name, **keys))]


CLEAN = [(row["question"], row["answer"]) for row in ROWS]
TEXTS = {
    "rows.jsonl": as_jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines.json": as_jsonl(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "capitals.jsonl": as_jsonl({" Question": row["question"], "ANSWER": row["answer"]} for row in ROWS),
    "rows.csv": as_csv(ROWS),
    "semicolons.CSV": as_csv(ROWS, ";", ["Question ", "Answer"]) + ";\n;\n",
    "excel.csv": "sep=|\n" + as_csv(ROWS, "|"),
    "rows.tsv": as_csv(ROWS, "\t"),
    "odd [1]*.csv": as_csv(ROWS),
}
SAVINGS = {
    "plain": str.encode,
    "marked": lambda content: content.encode("utf-8-sig"),
    "windows": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda content: f"\n \n{content}\n\n".encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_text_files_as_people_save_them(tmp_path, saving):
    for name, content in TEXTS.items():
        assert read(tmp_path, name, SAVINGS[saving](content)) == CLEAN, name


def test_compressed_parquet_and_saved_folders(tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "rows.parquet")
    table.with_format("numpy").save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=table, test=table.select([4, 1])).save_to_disk(tmp_path / "two")
    assert read(tmp_path, "rows.jsonl.gz", gzip.compress(TEXTS["rows.jsonl"].encode())) == CLEAN
    assert read(tmp_path, "rows.parquet") == read(tmp_path, "one") == read(tmp_path, "two") == CLEAN
    assert [prompt.gold for prompt in open_agent(tmp_path, dataset="two", eval_split="test").eval_prompts(9)] == [
        "1.10",
        "1e3",
    ]
    with pytest.raises(UserError, match="no split 'tst'; did you mean test"):
        read(tmp_path, "two", split="tst")
    with pytest.raises(UserError, match=r"cannot load the dataset .*cut.parquet"):
        read(tmp_path, "cut.parquet", (tmp_path / "rows.parquet").read_bytes()[:-9])


def test_a_copy_of_a_hub_repository(tmp_path, monkeypatch):
    """`load_dataset` reads it as it would read the Hub's."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name, rows in (("train", ROWS), ("test", ROWS[:2])):
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "repository" / "data" / f"{name}-00000-of-00001.parquet")
    assert read(tmp_path, "repository") == CLEAN and read(tmp_path, "repository", split="test") == CLEAN[:2]


def test_a_json_array_is_read_across_chunks(tmp_path, monkeypatch):
    rows = [row | {"more": [True, None, -1.5e-3, "\\é" * n]} for n, row in enumerate(ROWS)]
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    for chunk in range(1, 60):
        monkeypatch.setattr(text_files, "_CHUNK", chunk)
        found = [(line, json.loads(row)) for line, row in text_files.READERS[".json"](tmp_path / "rows.json")]
        assert found == [(2 + 10 * n, row) for n, row in enumerate(rows)]


def test_an_edited_file_is_read_again(tmp_path):
    assert read(tmp_path, "rows.csv", "prompt,answer\na,1\n") == [("a", "1")]
    assert read(tmp_path, "rows.csv", "prompt,answer\nb,2\n") == [("b", "2")]


def test_numbers_where_text_is_expected(tmp_path):
    chat = [{"role": "user", "content": 7}]
    rows = [{"prompt": 42, "answer": 18.0}, {"prompt": chat, "answer": 1e-7}, {"prompt": 0, "answer": [0]}]
    expected = [("42", "18"), ([{"role": "user", "content": "7"}], "0.0000001"), ("0", "0")]
    assert read(tmp_path, "rows.jsonl", as_jsonl(rows)) == expected


def test_csv_columns_are_numbers_only_if_nothing_is_lost(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "prompt,answer,code,note\n\"[{'role': 'user', 'content': 'a'}]\",1,07,\nb,2.5,8,x\n"
    )
    first, second = epoch(open_agent(tmp_path, dataset="rows.csv"))
    assert first.content == [{"role": "user", "content": "a"}]
    assert [first.columns, second.columns] == [
        {"answer": 1, "code": "07", "note": None},
        {"answer": 2.5, "code": "8", "note": "x"},
    ]


GOOD = b'{"prompt": "fine", "answer": 1}\n\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"prompt": "a"', "line 3 is not valid JSON"),
        ("a.jsonl", GOOD + b"[1]", "line 3 holds a list"),
        ("a.jsonl", GOOD + b'{"x": ' + b"[" * 100_000, "line 3 is not valid JSON"),
        ("a.jsonl", GOOD + b'{"question": "a"}', "line 3: it has no 'prompt' .*question.*prompt_column"),
        ("a.jsonl", GOOD + b'{"prompt": " "}', "line 3: 'prompt' is ' '"),
        ("a.jsonl", GOOD + b'{"prompt": [{"text": "a"}]}', "line 3: .*role and content"),
        ("a.jsonl", GOOD + b'{"prompt": "a", "answer": " "}', "line 3: 'answer' is empty, and reward math needs"),
        ("a.jsonl", GOOD + b'{"prompt": "a", "answer": NaN}', "line 3: 'answer' is empty"),
        ("a.jsonl", GOOD + b'{"prompt": "a", "answer": [1, 2]}', "line 3: .*one short answer"),
        ("a.jsonl", GOOD + b'{"prompt": "caf\xe9"}', "line 3 is not UTF-8"),
        ("a.jsonl", GOOD + b'{"prompt": "\\ud83d", "answer": 1}', "line 3: .*half a character"),
        ("a.jsonl", GOOD + b'{"prompt": "' + b"x" * 2**24, "line 3: .*limit of 16,777,216 characters"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1: there is no gold answer.*answer_column"),
        ("a.jsonl", b'{"text": "a"}', r"no column is named prompt.*\(there are text\); .*set prompt_column"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.json", b"[]", "has no rows"),
        ("a.json", b'[\n{"prompt": "a", "answer": 1},\n{"prompt":\n"b" "answer": 1}]', "line 4 is not valid JSON"),
        ("a.json", b'[\n{"prompt": "a", "answer": 1}\n{"prompt": "b"}]', "line 3 is not valid JSON"),
        ("a.json", b'[\n{"prompt": "a", "answer": 1},\n', "line 3: the file ends before its list"),
        ("a.json", b'[\n{"prompt": "a", "answer": 1},\n"b"]', "line 3 holds a str"),
        ("a.json", b'[\n{"prompt": "' + b"x" * 2**25, "line 2: .*limit of"),
        ("a.csv", b'prompt,answer\n"a\nb",1\nc,d,2\n', "line 4 has 3 cells and the header 2"),
        ("a.csv", b"prompt,answer\na,1\nb\n", "line 3 has 1 cells"),
        ("a.csv", b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3 is not valid CSV"),
        ("a.csv", b"\nprompt;answer\na;1\n;2\n", "line 4: it has no 'prompt'"),
        ("a.csv", b"prompt,answer,answer\na,1,2\n", "line 1: .*'answer' twice"),
        ("a.csv.gz", gzip.compress(b"prompt,answer\na,1\n")[:-9], "cannot read"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_broken_row_gets_its_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"(?=.*{name}).*{message}"):
        read(tmp_path, name, content)


def test_a_broken_parquet_row_gets_its_number(tmp_path):
    datasets.Dataset.from_list([*ROWS, {"question": None, "answer": "1"}]).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(UserError, match=r"rows\.parquet row 7: it has no 'question'"):
        read(tmp_path, "rows.parquet")


@pytest.mark.parametrize(
    ("name", "layout", "rows", "gold"),
    [
        ("gsm8k_test.jsonl", "GSM8K", 1319, "18"),
        ("gsm8k_model_solutions.jsonl", "custom", 1319, "18"),
        ("math500.jsonl", "MATH", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("verl_math500.parquet", "verl", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("oreal_format_gsm8k_derived.jsonl", "OREAL", 200, "18"),
        ("trl_conversational_prompt_only.jsonl", "TRL", 19, None),
    ],
)
def test_layouts_of_real_files(tmp_path, data, name, layout, rows, gold):
    agent = open_agent(tmp_path, max_length=4000, dataset=data / name, rewards=["math" if gold else "length"])
    prompts = epoch(agent)
    assert (agent.training.layout.name, len(prompts), prompts[0].gold) == (layout, rows, gold)


def test_named_columns_override_the_layout(tmp_path):
    rows = [{"prompt": "p", "answer": 1, "solution": "so \\boxed{\\frac{1}{2}}.", "meta": {"ask": "q"}}]
    found = read(tmp_path, "rows.jsonl", as_jsonl(rows), prompt_column="meta.ask", answer_column="Solution")
    assert found == [("q", "\\frac{1}{2}")]


def test_difficulty_balancing(tmp_path):
    rates = [0, 0.19, 0.2, 0.6, 0.79, 0.8, 1]
    write_lines(tmp_path / "rows.jsonl", [{"question": "q", "gold_answer": 1, "pass_rate": rate} for rate in rates])

    def repeats(table):
        prompts = epoch(open_agent(tmp_path, dataset="rows.jsonl", difficulty_balancing=table))
        assert {prompt.source for prompt in prompts} == {"math"}
        return [Counter(prompt.row for prompt in prompts)[row] for row in range(7)]

    assert repeats(True) == [6, 6, 4, 2, 2, 0, 0] and repeats(False) == [1] * 7
    assert repeats([[0.6, 1, 3], [0, 2, 1]]) == [1, 1, 1, 3, 3, 3, 1]  # the first interval wins


def test_oreals_table_gives_its_published_count(tmp_path, data):
    name = data / "oreal_format_gsm8k_derived.jsonl"
    assert len(epoch(open_agent(tmp_path, max_length=999, dataset=name, difficulty_balancing=True))) == 786


def lengths(folder, *sizes):
    return write_lines(folder / "rows.jsonl", [{"prompt": "x" * size, "answer": 1} for size in sizes])


def test_overlong_prompts_are_counted_and_never_cut(tmp_path):
    said, path = [], lengths(tmp_path, 5, 18, 17, 9999, 1, 2)
    agent = open_agent(tmp_path, max_length=20, warnings=said, dataset=path, eval_dataset=path)
    assert [len(text(prompt)) for prompt in epoch(agent)] == [7, 19, 3, 4]
    assert [prompt.row for prompt in agent.eval_prompts(3)] == [0, 2, 4]
    assert "2 of 6 prompts leave no room to answer within 20 tokens and are skipped" in said[0] and "line 2" in said[0]
    with pytest.raises(UserError, match=r"line 2: 2 of 6 prompts .* raise --seq-length"):
        open_agent(tmp_path, max_length=20, dataset=path, overlong_prompts="refuse")
    with pytest.raises(UserError, match=r"4 of 6 prompts .* or set overlong_prompts: skip"):
        open_agent(tmp_path, max_length=7, dataset=path)
    assert len(epoch(open_agent(tmp_path, max_length=7, dataset=path, overlong_prompts="skip"))) == 2


def test_overlong_prompts_beyond_the_survey_are_skipped_when_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_SURVEY_ROWS", 4)
    said, path = [], lengths(tmp_path, *[3, 3, 30] * 20)
    first, second = (epoch(open_agent(tmp_path, max_length=20, warnings=said, dataset=path)) for _ in range(2))
    assert "about 20 of 60 prompts" in said[0] and first == second
    assert {prompt.row for prompt in first} == {row for row in range(60) if row % 3 < 2}
    assert sum(prompt.skipped > 0 for prompt in first) == 16


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_rows_add_under_300_mb(model):
    script = Path(__file__).parent.parent / "benchmarks" / "large_dataset.py"
    result = json.loads(subprocess.check_output([sys.executable, script, "jsonl", "--starts=1", "--hf-model", model]))
    assert result["distinct_prompts"] == 256 and result["added_peak_mb"] < 300


def test_decimal_commas(tmp_path):
    assert read(tmp_path, "a.csv", "prompt;answer\na;2,5\nb;0,125\nc;1,250\nd;3\n") == [
        *zip("abcd", ["2.5", "0.125", "1.250", "3"], strict=True)
    ]
    with pytest.raises(UserError, match="line 3: 1,250 may have a decimal comma"):
        read(tmp_path, "a.csv", "prompt;answer\na;2\nb;1,250\n")


def test_doubtful_and_broken_rows_are_counted(tmp_path):
    answers = ["One and one. The answer is 2.", "#### 2\nThe answer is: 2", "Adding one and one gives 2", "#N/A", None]
    said, rows = [], as_jsonl({"prompt": "q", "answer": answer} for answer in answers)
    found = read(tmp_path, "rows.jsonl", rows, skip_broken_rows=True, warnings=said)
    assert [gold.rstrip(".") for _, gold in found] == ["2", "2", *answers[2:4]]
    assert "1 of 5 rows are broken" in said[0] and "line 5" in said[0] and "2 of 5 gold answers" in said[1]
