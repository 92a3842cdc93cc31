"""A scripted policy behind the real endpoint. The other files here run in other projects' Python environments."""

import asyncio
import functools
import json
import string

import transformers
from tokenizers import Tokenizer, decoders, models

from megatron_rl.envs.agent import Context
from megatron_rl.envs.config import load_environments
from megatron_rl.generation.protocol import Sampling
from megatron_rl.generation.server.endpoint import Endpoint
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.rewards.rubric import EPISODE
from megatron_rl.rollout import Completion
from tests.launcher import write_lines

STOP, LENGTH = 2, 4000
TEMPLATE = (
    "{% if tools %}<s>tools:{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
VOCABULARY = {piece: index for index, piece in enumerate(["<unk>", "<s>", "</s>", *string.printable, "co"])}


@functools.cache
def tokenizer():
    """It merges `c` and `o`, which the policy samples apart, so text that was encoded again would show."""
    backend = Tokenizer(models.BPE(VOCABULARY, [("c", "o")], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    return PromptTokenizer(fast, {STOP})


def open_agent(folder, kind, rows=None, warn=print, **keys):
    if rows is not None:
        keys["dataset"] = str(write_lines(folder / "rows.jsonl", rows))
    path = write_lines(folder / "env.yaml", [[{"agent_type": kind, "agent_args": keys}]])
    return load_environments(path, Context(tokenizer(), LENGTH, warn))[0].agent


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play_all(agent, scripts, prompt=None, thinks=lambda: None):
    """One scored rollout for each script, all at once. A script lists what the policy says in each turn."""
    prompt, endpoint = prompt or agent.train_prompt(0, 0), Endpoint()

    async def play(script):
        turns, sampled = iter(script), []

        async def sample(tokens, limit, stop):
            thinks()
            said = [*(VOCABULARY[char] for char in next(turns)), STOP]
            sampled.extend(said[:limit])
            return Completion(0, said[:limit], [-1.0] * len(said[:limit]), "length" if len(said) > limit else "stop")

        open_session = functools.partial(endpoint.open, agent.prompting, Sampling())
        episode = agent.new_episode(prompt, sample, LENGTH, open_session)
        outcome, rollout = await episode.play(agent.episode), episode.rollout
        agent.rubric.combine(rollout, {EPISODE: outcome})
        mask = rollout.loss_mask or [1] * len(rollout.response_tokens)
        if rollout.reward is not None:
            assert [token for token, kept in zip(rollout.response_tokens, mask, strict=True) if kept] == sampled
            assert not rollout.forks
        return rollout

    async def together():
        return await asyncio.gather(*map(play, scripts))

    try:
        return asyncio.run(together())
    finally:
        endpoint.close()


def play(agent, *turns, **options):
    return play_all(agent, [turns], **options)[0]


def transcript(rollout):
    return tokenizer().decode(rollout.prompt_tokens + rollout.response_tokens, special=True)
