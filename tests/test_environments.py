"""Environment files, mixes, presets and prompt formats."""

import re

import datasets
import pytest

from megatron_rl.envs.mix import Mix, largest_remainder
from megatron_rl.errors import UserError
from megatron_rl.rollout import Rollout
from megatron_rl.runtime.command import load_tokenizer
from tests.characters import epoch, open_agent, open_file, text
from tests.launcher import write_lines

ROWS = [{"prompt": f"quéstion {index}", "answer": index} for index in range(6)]
ARGS = "dataset: rows.jsonl, rewards: [reward.py:one]"
CHAT = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
AGENTS = """
from megatron_rl.envs import Agent, DatasetAgent
class Counting(Agent):
    step: int = 1
    max_k = 4
    def train_prompt(self, position, seed):
        return self.prompt(f"n={position * self.step}", gold=position, parity=position % 2)
class Built(DatasetAgent):
    def __init__(self, colour="red", **keys):
        super().__init__(**keys)
        self.shade = colour
class Blocking(Counting):
    def episode(self, episode): ...
class Clashing(Counting):
    folder: str = ""
class Broken(Agent):
    def train_prompt(self, position, seed):
        return {}["gone"]
class Stranger: ...
"""


def entry(args=ARGS, rest="", kind="DatasetAgent"):
    return f"- {{agent_type: '{kind}', agent_args: {{{args}}}{rest}}}\n"


@pytest.fixture
def load(tmp_path):
    write_lines(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "reward.py").write_text(
        "def one(completions, answer):\n    return [1] * len(completions)\ndef needy(completions, gold): ...\n"
    )
    (tmp_path / "broken.py").write_text("import no_such_module\n")
    (tmp_path / "agents.py").write_text(AGENTS)
    return lambda text=None, **options: open_file(tmp_path, entry() if text is None else text, **options)


def prompt_at(mix, rollout_batch, index):
    return mix.prompt(mix.prompt_id(rollout_batch, index))


def test_each_epoch_is_a_seeded_shuffle_of_every_row(load):
    mix = Mix(load(), prompts_per_rollout_batch=4, seed=1)
    order = [prompt_at(mix, rollout_batch, index).row for rollout_batch in range(3) for index in range(4)]
    assert sorted(order[:6]) == sorted(order[6:]) == list(range(6)) and order[:6] != order[6:]
    assert [prompt_at(Mix(load(), 4, seed=1), 2, index).row for index in range(4)] == order[8:]
    assert [prompt_at(Mix(load(), 6, seed=2), 0, index).row for index in range(6)] != order[:6]


def test_weights_and_evaluation_only_entries(load):
    file = entry(f"env_id: a, {ARGS}", ", weight: 3") + entry(f"env_id: b, {ARGS}")
    entries = load(file + entry(f"env_id: c, {ARGS}", ", evaluation_only: true"))
    mix = Mix(entries, 8, seed=1)
    assert "".join(prompt_at(mix, 0, index).env_id for index in range(8)) == "aaaaaabb"
    assert [(prompt.env_id, prompt.row) for prompt in mix.eval_prompts(2)] == [("c", 0), ("c", 1)]
    assert largest_remainder([0.5, 0.3, 0.2], 7) == [4, 2, 1]
    with pytest.raises(UserError, match="b would get none"):
        Mix(entries, 1, seed=1)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["<hi>", "<s><u>"]),
        ({"raw_prompts": True}, ["hi", "s\n\nu"]),
        ({"system_prompt": "Be brief"}, ["<Be brief><hi>", "<s><u>"]),
        (
            {"instruction": "Box it", "raw_prompts": True, "system_prompt": "S"},
            ["S\n\nhi\n\nBox it", "s\n\nu\n\nBox it"],
        ),
    ],
)
def test_how_a_prompt_is_worded(tmp_path, keys, expected):
    write_lines(tmp_path / "rows.jsonl", [{"q": "hi", "answer": 1}, {"q": CHAT}])
    prompts = epoch(open_agent(tmp_path, dataset="rows.jsonl", prompt_column="q", rewards="length", **keys))
    assert list(map(text, prompts)) == expected
    assert [(p.content, p.columns) for p in prompts] == [("hi", {"answer": 1}), (CHAT, {"answer": None})]


def test_templates_and_the_bos_token(tmp_path, model):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "hi", "answer": 1}])
    template = "{{ bos_token }}{{ mood }}={{ messages[0].content }}"
    (tmp_path / "own.jinja").write_text(template)

    def rendered(skips_bos=False, **keys):
        tokenizer = load_tokenizer(str(model), skips_bos)
        (prompt,) = epoch(open_agent(tmp_path, dataset="rows.jsonl", tokenizer=tokenizer, **keys))
        return tokenizer.decode(prompt.tokens, special=True)

    assert rendered() == "<s>u:hi</s><s>a:" and rendered(skips_bos=True) == "u:hi</s><s>a:"
    for source in (template, "own.jinja"):
        assert rendered(chat_template=source, chat_template_kwargs={"mood": "calm"}) == "<s>calm=hi"
    with pytest.raises(UserError, match=r"line 1: the chat template refused the prompt \(no\)"):
        rendered(chat_template="{{ raise_exception('no') }}")


def test_the_model_goes_on_from_a_last_message_of_its_own(tmp_path, model):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": [*CHAT, {"role": "assistant", "content": "so"}], "answer": 1}])
    tokenizer, said = load_tokenizer(str(model)), []
    (prompt,) = epoch(open_agent(tmp_path, dataset="rows.jsonl", tokenizer=tokenizer, system_prompt="x", warnings=said))
    assert tokenizer.decode(prompt.tokens, special=True) == "<s>s:s</s><s>u:u</s><s>a:so" and "system_prompt" in said[0]


def test_a_users_own_class_and_its_keys(load):
    own = entry("step: 3, rewards: [math]", kind="agents.py:Counting")
    counting, built = (each.agent for each in load(own + entry(f"colour: blue, {ARGS}", kind="agents.py:Built")))
    prompt = counting.train_prompt(5, 0)
    assert (text(prompt), prompt.gold, prompt.columns, prompt.env_id) == ("<n=15>", "5", {"parity": 1}, "counting")
    assert (counting.max_k, built.shade, len(epoch(built))) == (4, "blue", 6)


def test_keys_that_do_nothing_are_reported(load):
    load(entry(f"{ARGS}, max_turns: 3, split: test, raw_prompts: true, chat_template: '{{}}'"), warnings=(said := []))
    assert sorted(line.split()[1] for line in said) == ["chat_template", "max_turns", "split"]


BOMB = "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30))
MERGES = "- &a0 {x: 1}\n" + "".join(f"- &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}, *a{n}]}}\n" for n in range(30))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("", "must hold a list"),
        ("agent_type: DatasetAgent", "must hold a list"),
        ("- a: [\n- b", "line 2 is not valid YAML"),
        ("- !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("[" * 100_000, "line 1 .*deeper than 32 levels"),
        ("- " * 100_000, "line 1 .*deeper than 32 levels"),
        (BOMB, "more than 50,000 values"),
        (MERGES, "more than 50,000 values"),
        ("- &a [*a]", "refers to itself"),
        ("# " * 200_000, "limit of 256 KiB"),
        ("- 3", "entry 1: found a int"),
        (entry(kind="GSM8Agent"), "unknown agent_type 'GSM8Agent'; did you mean GSM8KAgent"),
        (entry(kind="RemoteAgent"), "url is missing"),
        (entry(kind="megatron.rl.agent.nemo_gym.NemoGymAgent"), "url is missing"),
        (entry(kind="agents.py:Stranger"), "subclass Agent"),
        (entry(kind="agents.py:Blocking"), "async def"),
        (entry(kind="agents.py:Clashing"), "key folder.*rename"),
        (entry("rewards: math", kind="agents.py:Broken"), r"Broken raised KeyError.*agents.py line \d+"),
        (entry("stepp: 2", kind="agents.py:Counting"), "did you mean step"),
        (entry("step: two", kind="agents.py:Counting"), "step must be a whole number"),
        (entry("answer_format: bold", kind="GSM8KAgent"), "answer_format must be tagged or boxed"),
        (entry("format_reward: 1, rewards: math", kind="GSM8KAgent"), "format_reward belongs to"),
        (entry(rest=", wieght: 1"), "did you mean weight"),
        (entry(rest=", weight: 0"), "make it positive"),
        (entry(rest=", weight: heavy"), "weight must be a number"),
        (entry(f"{ARGS}, eval_datset: x"), "did you mean eval_dataset"),
        (entry(f"{ARGS}, dataset: other.jsonl"), "dataset is given twice"),
        (entry(f"{ARGS}, prompt_column: promt"), "no column 'promt'.*did you mean prompt"),
        (entry(f"{ARGS}, hold_out: 6"), "leaves none of the 6 rows"),
        (entry(f"{ARGS}, eval_split: test"), "has no splits"),
        (entry(f'{ARGS}, instruction: "use \\boxed"'), "use single quotes"),
        (entry("dataset: rows.jsonl, rewards: ['builtins:max']"), "wrap it in a function"),
        (entry(f"{ARGS}, max_k: 0"), "max_k must be positive"),
        (entry(f"{ARGS}, stop: ['']"), "stop word is empty"),
        (entry(f"{ARGS}, chat_template: gone.jinja"), "cannot read the chat_template"),
        (entry(f"{ARGS}, difficulty_balancing: true"), "no column 'pass_rate'"),
        (entry(f"{ARGS}, difficulty_balancing: [[0, 1, 0.5]]"), "from, below, repeats"),
        (entry(f"{ARGS}, routes: {{a: [two]}}"), "unknown reward 'two'"),
        (entry(f"{ARGS}, routes: {{a: [one]}}"), "no row can be scored"),
        (entry("rewards: [reward.py:one]"), "dataset is missing"),
        (entry("dataset: rows.jsonl"), "rewards is missing"),
        (entry("dataset: gone.jsonl, rewards: [reward.py:one]"), "cannot read .*gone.jsonl"),
        (entry("dataset: reward.py, rewards: [reward.py:one]"), "unknown ending"),
        (entry("dataset: rows.jsonl, rewards: [maths]"), "did you mean math.*file.py:function"),
        (entry("dataset: rows.jsonl, rewards: [math, math]"), "name math is taken"),
        (entry("dataset: rows.jsonl, rewards: [{weight: 2}]"), "needs a function"),
        (entry("dataset: rows.jsonl, rewards: [{function: math, require_stp: no}]"), "did you mean require_stop"),
        (entry("dataset: rows.jsonl, rewards: [{function: format, pattern: '('}]"), "no regular expression"),
        (entry("dataset: rows.jsonl, rewards: [countdown]"), "'nums'"),
        (entry("dataset: rows.jsonl, rewards: [reward.py]"), "only a file"),
        (entry("dataset: rows.jsonl, rewards: [gone.py:one]"), "no file .*gone.py"),
        (entry("dataset: rows.jsonl, rewards: [reward.py:onee]"), "did you mean one"),
        (entry("dataset: rows.jsonl, rewards: [broken.py:one]"), "no_such_module"),
        (entry("dataset: rows.jsonl, rewards: [reward.py:needy]"), "'gold'.*it may take .*answer"),
        (entry(f"{ARGS}, reward_weights: [1, 2]"), "2 reward_weights for 1"),
        (entry() * 2, "entry 2: env_id rows is used twice"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_environment_file(load, file, message):
    with pytest.raises(UserError, match=message):
        load(file)


def hub_rows(name, count):
    """Each preset's dataset, in the layout that it has on the Hub."""
    row = {
        "openai/gsm8k": lambda n: {"question": f"q{n}", "answer": f"So it is.\n#### {n}"},
        "BytedTsinghua-SIA/DAPO-Math-17k": lambda n: {
            "data_source": "math_dapo",
            "prompt": [{"role": "user", "content": f"q{n}"}],
            "reward_model": {"ground_truth": str(n), "style": "rule"},
        },
        "Maxwell-Jia/AIME_2024": lambda n: {"ID": "I", "Problem": f"q{n}", "Solution": "\\boxed{-1}", "Answer": n},
        "nvidia/OpenMathInstruct-2": lambda n: {
            "problem": f"q{n}",
            "generated_solution": "",
            "expected_answer": str(n),
        },
        "SynthLabsAI/Big-Math-RL-Verified": lambda n: {"problem": f"q{n}", "answer": str(n), "source": "amc"},
        "Jiayi-Pan/Countdown-Tasks-3to4": lambda n: {"target": n, "nums": [n, 2, 2]},
    }[name]
    return [row(n) for n in range(count)]


@pytest.mark.parametrize(
    ("preset", "name", "wording", "held_out"),
    [
        ("GSM8KAgent", "openai/gsm8k", "<q7\n\n.*boxed", 3),
        ("DAPOAgent", "BytedTsinghua-SIA/DAPO-Math-17k", "<q7>", 3),
        ("AIMEAgent", "Maxwell-Jia/AIME_2024", "<q7\n\n.*<answer>", 30),
        ("OpenMathInstructAgent", "nvidia/OpenMathInstruct-2", "<q7\n\n.*<answer>", 3),
        ("BigMathAgent", "SynthLabsAI/Big-Math-RL-Verified", "<q7\n\n.*<answer>", 3),
        ("CountdownAgent", "Jiayi-Pan/Countdown-Tasks-3to4", "<Reach 7 from the numbers 7, 2, 2.*<answer>", 3),
    ],
)
def test_each_preset_takes_a_local_file(tmp_path, scorer, preset, name, wording, held_out):
    write_lines(tmp_path / "rows.jsonl", hub_rows(name, 30))
    agent = open_agent(tmp_path, preset, dataset_file="rows.jsonl", env_id="own", max_k=4, max_turns=1)
    prompt = epoch(agent)[7]
    assert re.match(wording, text(prompt)) and len(agent.eval_prompts(99)) == held_out
    right = "7 + 2 - 2" if preset == "CountdownAgent" else "7"
    rollouts = [Rollout([], [], finish_reason="stop", response=f"<answer>{answer}</answer>") for answer in (right, "8")]
    assert [r.correct for r in scorer.submit(agent.rubric, prompt, rollouts).result()] == [True, False]


def test_megatron_lms_files_load_unchanged(tmp_path, monkeypatch):
    """In both of the spellings that its releases have used. The Hub's datasets are stood in for."""
    asked = []

    def load_dataset(name, config, split):
        asked.append((name, config, split))
        return datasets.Dataset.from_list(hub_rows(name, 30 if "AIME" in name or split == "test" else 20_000))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    file = """
- agent_type: examples.rl.environments.countdown.countdown_agent.CountdownAgent
  agent_args: {hf_dataset_name: Jiayi-Pan/Countdown-Tasks-3to4, split: train}
  weight: 1.0
- {agent_type: examples.rl.environments.math.openmath_agent.OpenMathInstructAgent, agent_args: {}, weight: 1.0}
- {agent_type: DAPOAgent, agent_args: {format_reward: 0.0}, weight: 1.0}
- {agent_type: AIMEAgent, agent_args: {format_reward: 0.0}, weight: 0.0, evaluation_only: true}
- agent_type: GSM8KAgent
  agent_args: {answer_format: boxed, format_reward: 0.5, negative_reward: 0, partial_end_reward: 0.75, chat_mode: true}
  evaluation_only: false
"""
    agents = [entry.agent for entry in open_file(tmp_path, file)]
    assert {a.env_id: (a.training and a.training.rows, a.held_out.rows) for a in agents} == {
        "countdown": (range(18_976), range(18_976, 20_000)),
        "openmath_instruct": (range(18_976), range(18_976, 20_000)),
        "dapo": (range(16_893), range(16_893, 17_917)),
        "aime": (None, range(30)),
        "gsm8k": (range(20_000), range(30)),
    }
    assert asked[-2:] == [("openai/gsm8k", "main", "test"), ("openai/gsm8k", "main", "train")]
    assert agents[-1].rubric.rewards["math"].options["partial_end_reward"] == 0.75
