"""Tables as spreadsheets, pandas and people save them; folders and lists of files; and a second start."""

import datetime
import json

import datasets
import openpyxl
import pandas as pd
import pytest

from megatron_rl.digests import digest
from megatron_rl.envs import row_cache, split, spreadsheets
from megatron_rl.errors import UserError
from tests.characters import open_agent
from tests.launcher import write_lines
from tests.test_datasets import read

ROWS = [{"question": "Café’s 5 € – “why”?", "answer": "007"}, {"question": "Größe?", "answer": "1/2"}]
CLEAN = [(row["question"], row["answer"]) for row in ROWS]
FIRST, SECOND = (f"{question},{answer}\n" for question, answer in CLEAN)
HEADER = "question,answer\n"


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (f"Sums for week 3\n\n{HEADER}{FIRST}{SECOND}", None),
        (f"Sums,\nMade by the school,\n,\n{HEADER}{FIRST}{SECOND}", None),
        (f"{HEADER}{FIRST}\ufeff{HEADER}{SECOND}", None),
        (f"{HEADER}{FIRST}{SECOND}Total,7.5\n", "line 4 holds totals, and is left out"),
    ],
)
def test_titles_repeated_headers_and_totals_are_no_prompts(tmp_path, separator, text, warning):
    assert read(tmp_path, "a.csv", text.replace(",", separator), warnings=(said := [])) == CLEAN
    assert [warning in line for line in said] == [True] * bool(warning)


def test_a_title_with_commas_and_a_header_of_ones_own(tmp_path):
    text = "Sums, week 3, for all\ntask;kind;answer\nWhy?;question;1\nsum;question;2\n"
    assert read(tmp_path, "a.csv", text, prompt_column="task") == [("Why?", "1"), ("sum", "2")]


def test_excels_code_page(tmp_path):
    assert read(tmp_path, "a.csv", f"{HEADER}{FIRST}{SECOND}".encode("cp1252"), warnings=(said := [])) == CLEAN
    assert read(tmp_path, "a.csv", warnings=said) == CLEAN
    assert len(said) == 2 and all("read as Windows-1252; if 'Café’s" in line for line in said), "from the cache too"


def test_tabs_with_no_quoting(tmp_path):
    for rows in ([('"Hi" she said', "1"), ("b", "2")], [('"Open', "1"), ("b", "2")]):
        assert read(tmp_path, "a.tsv", "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in rows)) == rows
    assert read(tmp_path, "a.tsv", 'question\tanswer\n"a\t1\nb"\t2\n', warnings=(said := [])) == [("a\t1\nb", "2")]
    assert "quotation marks join some of its 2 lines" in said[0]


def test_a_sum_that_is_a_question_is_no_total(tmp_path):
    text = 'op,question,answer\nsum,12 + 7 = ?,19\naverage,"2, 4, 6",4\n'
    assert read(tmp_path, "a.csv", text) == [("12 + 7 = ?", "19"), ("2, 4, 6", "4")]


@pytest.mark.parametrize(
    ("separator", "cells", "golds", "warning"),
    [
        (";", ["2,5", "1/2"], ["2.5", "1/2"], "read as 2.5; if they mean 2, 5"),
        ("\t", ["2,5", "3"], ["2.5", "3"], "read as 2.5"),
        (";", ["2,5", "1.25"], ["2,5", "1.25"], "read as 2, 5; if they mean 2.5"),
        (",", ['"2,5"', "3"], ["2,5", "3"], "read as 2, 5"),
        (";", ["1.234,5", "3"], ["1234.5", "3"], None),
        ("\t", ["1,000", "2,3"], ["1,000", "2,3"], "read as 2, 3"),
        ("\t", ["1,250", "3"], ["1,250", "3"], None),
    ],
)
def test_a_comma_between_digits(tmp_path, separator, cells, golds, warning):
    text, said = (
        "".join(f"{'question' if cell == 'answer' else 'q'}{separator}{cell}\n" for cell in ["answer", *cells]),
        [],
    )
    assert [gold for _, gold in read(tmp_path, "a.csv", text, warnings=said)] == golds
    assert [warning in line for line in said] == [True] * bool(warning)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path.name


def test_workbooks(tmp_path, monkeypatch):
    typed = [(18, 18.0), ("day", datetime.date(2020, 1, 2)), ("time", datetime.time(3, 15)), ("half", 0.5)]
    table = [["Sums"], [], ["question", "answer"], *CLEAN, *typed, ["Total", 18.5]]
    expected = [*CLEAN, ("18", "18"), ("day", "2020-01-02"), ("time", "3:15"), ("half", "0.5")]
    assert read(tmp_path, workbook(tmp_path / "a.xlsx", notes=[["Read me"]], sums=table)) == expected
    two = workbook(tmp_path / "b.xlsx", train=table, test=[*table[:4], ["why?"]])
    assert read(tmp_path, two, split="train") == expected
    with pytest.raises(UserError, match="has the sheets train, test; name one with split"):
        read(tmp_path, two)
    with pytest.raises(UserError, match=r"b\.xlsx row 5: 'answer' is empty"):
        read(tmp_path, two, split="test")
    with pytest.raises(UserError, match=r"cannot load the dataset .*c\.xlsx"):
        read(tmp_path, "c.xlsx", "question,answer")
    monkeypatch.setattr(spreadsheets, "MAX_WORKBOOK_BYTES", 999)
    with pytest.raises(UserError, match="unpacks to more than"):
        read(tmp_path, workbook(tmp_path / "d.xlsx", sums=table[:4]))


@pytest.mark.parametrize("orient", [None, "records", "index", "split", "table"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    assert read(tmp_path, "a.json", pd.DataFrame(ROWS).to_json(orient=orient)) == CLEAN


def test_rows_inside_one_object(tmp_path):
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    for document in ({"data": ROWS}, {"version": 1, "items": ROWS}, columns):
        assert read(tmp_path, "a.json", json.dumps(document, indent=1)) == CLEAN
    chat = [{"role": "user", "content": "q"}]
    assert read(tmp_path, "a.json", json.dumps({"prompt": chat, "answer": [1]})) == [(chat, "1")]
    with pytest.raises(UserError, match="has rows under train and test"):
        read(tmp_path, "a.json", json.dumps({"train": ROWS, "test": ROWS}))
    with pytest.raises(UserError, match=r"a\.json row 3: it has no 'question'"):
        read(tmp_path, "a.json", json.dumps({"data": [*ROWS, {"answer": 1}]}))


def test_a_folder_reads_like_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name, text in {"one/sums.csv": FIRST + SECOND, "shards/part-0.csv": FIRST, "shards/part-1.csv": SECOND}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(HEADER + text)
    assert read(tmp_path, "one") == read(tmp_path, "shards") == CLEAN
    assert read(tmp_path, "shards", split="train[1:]+train[:50%]") == CLEAN[::-1]

    write_lines(tmp_path / "both" / "problems.jsonl", ROWS[:1])
    write_lines(tmp_path / "both" / "heldout.jsonl", ROWS[1:])
    with pytest.raises(UserError, match=r"holds heldout\.jsonl, problems\.jsonl, and all would be rows of its train"):
        read(tmp_path, "both", split="train[:100]")
    assert read(tmp_path, ["both/problems.jsonl", "shards/part-1.csv"]) == CLEAN
    (tmp_path / "both" / "problems.jsonl").rename(tmp_path / "both" / "train.jsonl")
    assert read(tmp_path, "both") == CLEAN[:1]
    write_lines(tmp_path / "both" / "train_hard.jsonl", ROWS[1:])
    assert read(tmp_path, "both") == CLEAN


def test_a_folder_keeps_the_name_that_earlier_checkpoints_know_it_by(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write_lines(tmp_path / "rows" / "train.jsonl", ROWS)
    assert open_agent(tmp_path, dataset="rows").former_fingerprint() == digest([digest([2, *ROWS, ROWS[1]]), 2])


def test_a_second_start_checks_no_row_again(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "_ROWS_WORTH_KEEPING", 1)
    monkeypatch.setattr(row_cache, "_QUICK_TO_READ_BYTES", 0)
    monkeypatch.setattr(row_cache, "_SETTLED_SECONDS", 0)
    scans, run = [], split._Scan.run
    monkeypatch.setattr(split._Scan, "run", lambda self: scans.append(self) or run(self))

    def start(**keys):
        return read(tmp_path, "a.jsonl", warnings=(said := []), **{"skip_broken_rows": True} | keys), said

    write_lines(tmp_path / "a.jsonl", [*ROWS, {"question": "second start?"}])
    first = start()
    assert first == start() and len(scans) == 1 and first[0] == CLEAN and "1 of 3 rows are broken" in first[1][0]
    assert len(start(rewards=["format"])[0]) == 3
    with pytest.raises(UserError, match="line 3: 'answer' is empty"):
        start(skip_broken_rows=False)
    write_lines(tmp_path / "a.jsonl", [{"question": "second start?"}, *ROWS])
    assert start()[0] == CLEAN and "line 1" in start()[1][0]
