"""Questions that take two tool calls, the second on the first's result. Each has a new directory, so no answer can be
learned by heart, and the held-out questions name other people and cities."""

import functools
import json
import random

from agent import answer
from openai import AsyncOpenAI

from megatron_rl.envs import Agent, Episode
from megatron_rl.rollout import Prompt

PEOPLE = """
    Alice Bruno Clara David Elena Frank Grace Henry Irene James Karen Louis Maria Nina Oscar Paula Robert Sarah
    Thomas Victor Wendy Adam Betty Carl Diana Eric Fiona George Helen Ivan Julia Kevin Laura Martin Nancy Peter
""".split()  # noqa: SIM905
CITIES = """
    Paris London Berlin Madrid Rome Vienna Dublin Boston Chicago Denver Tokyo Cairo Sydney Toronto Moscow Athens
    Lisbon Prague Seattle Houston Geneva Munich Milan Dallas Delhi Seoul Miami Venice Warsaw Atlanta
""".split()  # noqa: SIM905
HELD_OUT = 10
QUESTIONS = [
    "Where does {} work?",
    "In which city is {}?",
    "I need to visit {}. Where do I go?",
    "Which office does {} sit in?",
    "Tell me the city of {}'s office.",
    "A parcel has come for {}. Where should I send it?",
]


def _call(tool: str, **arguments: str) -> dict:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": tool, "type": "function", "function": function}]}


def _demonstration(question: str, person: str, badge: str, city: str) -> list[dict]:
    return [
        {"role": "user", "content": question.format(person)},
        _call("badge", person=person),
        {"role": "tool", "tool_call_id": "badge", "content": badge},
        _call("office", badge=badge),
        {"role": "tool", "tool_call_id": "office", "content": city},
        {"role": "assistant", "content": city},
    ]


DEMONSTRATIONS = _demonstration(QUESTIONS[0], "Tom", "417", "Oslo") + _demonstration(
    QUESTIONS[1], "Lucy", "852", "Lima"
)


class Directory(Agent):
    has_tools: bool = True  # if false, every call finds nothing

    async def episode(self, episode: Episode) -> float:
        client = self._client.with_options(base_url=episode.base_url, api_key=episode.api_key)
        directory = episode.prompt.columns["directory"] if self.has_tools else {}
        said = await answer(client, [*DEMONSTRATIONS, *episode.messages], directory)
        return float(said.strip(" .\n") == episode.prompt.gold)

    @functools.cached_property
    def _client(self) -> AsyncOpenAI:
        """One for all episodes, since making one loads the system's certificates."""
        return AsyncOpenAI(base_url="http://127.0.0.1", api_key="unused")

    def train_prompt(self, position: int, seed: int) -> Prompt:
        return self._question(position, random.Random(f"{seed} {position}"), PEOPLE[HELD_OUT:], CITIES[HELD_OUT:])

    def eval_prompts(self, limit: int) -> list[Prompt]:
        rows = range(min(limit, 64))
        return [self._question(row, random.Random(row), PEOPLE[:HELD_OUT], CITIES[:HELD_OUT]) for row in rows]

    def _question(self, row: int, rng: random.Random, people: list[str], cities: list[str]) -> Prompt:
        person, badge, city = rng.choice(people), str(rng.randrange(100, 1000)), rng.choice(cities)
        directory = {"badge": {person: badge}, "office": {badge: city}}
        return self.prompt(rng.choice(QUESTIONS).format(person), gold=city, row=row, directory=directory)
