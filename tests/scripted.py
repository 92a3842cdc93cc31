"""Episodes on the real scheduler and endpoint, with a policy that says what a test tells it to."""

import contextlib
import json
import time
from concurrent.futures import Future
from types import SimpleNamespace

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megatron_rl.envs import Agent
from megatron_rl.envs.agent import Context
from megatron_rl.generation.protocol import Sampling
from megatron_rl.generation.scheduler import Job, Limits, Scheduler
from megatron_rl.generation.server.endpoint import Endpoint
from megatron_rl.models.tokenizer import PromptTokenizer
from megatron_rl.rollout import Completion

_TOOLS = "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
_TURNS = """{% for m in messages %}<s>{{ m.role }}
{% if m.reasoning_content and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}</s>
{%- endfor %}{% if add_generation_prompt %}<s>assistant
{% endif %}"""
_CALLS = {
    "qwen": "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
    "qwen-xml": "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama": '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
    "another": "[{{ c.function.name }}]{{ c.function.arguments | tojson }}[/]",
}
TEMPLATES = {name: _TOOLS + _TURNS.replace("CALL", call) for name, call in _CALLS.items()}
"""Like Qwen3's, they drop the reasoning before a user's turn."""


def make_tokenizer():
    """Bytes, and merges by which "hello" is one token, though a model may sample "he" and "llo"."""
    merges = [("h", "e"), ("l", "l"), ("ll", "o"), ("he", "llo")]
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<|python_tag|>"]}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATES["qwen"], **special)
    return PromptTokenizer(wrapped, {1})


TOKENIZER = make_tokenizer()


def text_of(tokens):
    return TOKENIZER.decode(tokens, special=True)


def call_of(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Policy:
    """`says` gives the reply to a prompt's text, or None to keep it waiting. A "¦" in it parts two tokens."""

    def __init__(self, says, tokenizer=TOKENIZER):
        self._says, self._waiting, self.requests, self.tokens_sampled = says, [], [], 0
        self._tokenizer = tokenizer

    def serving(self, *unused):
        return contextlib.nullcontext()

    def submit(self, request):
        self._waiting.append(request)
        self.requests.append(request)

    def step(self):
        time.sleep(0.0005)  # so that the server's thread gets to run
        said = {
            request.id: self._says(self._tokenizer.decode(request.prompt_tokens, special=True))
            for request in self._waiting
        }
        done = [self._completion(each, said[each.id]) for each in self._waiting if said[each.id] is not None]
        self._waiting = [each for each in self._waiting if said[each.id] is None]
        return done

    def _completion(self, request, text):
        ends = [text.index(word) + len(word) for word in request.stop if word in text]
        pieces = text[: min(ends, default=None)].split("¦")
        tokens = [token for piece in pieces for token in self._tokenizer.encode_piece(piece, True)]
        if self._tokenizer is TOKENIZER:  # with any other, a reply spells out its own end
            tokens += [1] * (not ends)
        kept = tokens[: request.max_new_tokens]
        self.tokens_sampled += len(kept)
        return Completion(request.id, kept, [-0.5] * len(kept), "stop" if kept == tokens else "length")


def _own_scores_only(rubric, prompt, rollouts, own):
    for rollout, score in zip(rollouts, own, strict=True):
        rubric.combine(rollout, {} if score is None else {"episode": score})
    (done := Future()).set_result(rollouts)
    return done


def play(
    agent, says, folder=None, size=1, max_length=4000, max_new_tokens=None, columns=None, tokenizer=TOKENIZER, **keys
):
    """`agent` is an agent's class, or its `episode` as a function. `says` may be a list of the replies in turn."""
    if not isinstance(agent, type):
        agent = type("Scripted", (Agent,), {"episode": staticmethod(agent)})
    replies, warnings = iter(says) if isinstance(says, list) else None, []
    policy, agent = Policy(says if replies is None else lambda prompt: next(replies), tokenizer), agent(**keys)
    agent.configure(folder)
    agent.open(Context(tokenizer, max_length, warnings.append), trains=True)
    alone, scorer = SimpleNamespace(leads=True, broadcast=lambda news: news), SimpleNamespace(submit=_own_scores_only)
    limits = Limits(max_length, max_new_tokens)
    scheduler = Scheduler(policy, limits, alone, scorer, endpoint=Endpoint(warn=warnings.append))
    try:
        job = Job(0, agent, agent.prompt("hi", "42", **columns or {}), size, Sampling(), (0,))
        (group,) = scheduler.run([job], 0, lambda *unused: None)
    finally:
        scheduler.close()
    return SimpleNamespace(rollout=group.rollouts[0], rollouts=group.rollouts, asked=policy.requests, warnings=warnings)


def played(*args, **keys):
    """An episode's failure, such as an assert's, would otherwise pass unseen."""
    result = play(*args, **keys)
    failures = {rollout.failure for rollout in result.rollouts}
    assert failures == {None}, failures
    return result
