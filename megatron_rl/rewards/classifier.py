"""A learned reward model: a sequence classifier with one label, which scores a whole conversation.

What needs transformers is in `models/classifier.py`. It runs in one worker process for each model, so generation
shares neither its interpreter nor its CUDA context with it.
"""

import asyncio
import functools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megatron_rl.errors import Outage, UserError
from megatron_rl.keys import checked, parameter_kinds
from megatron_rl.rewards.call import Call
from megatron_rl.rewards.pool import Pool
from megatron_rl.rewards.reasoning import without_reasoning
from megatron_rl.rewards.servers import NOT_AS_EXPECTED, Client, Problem, Queue, Servers, refuse_a_written_key
from megatron_rl.rewards.verdict import Failure
from megatron_rl.rollout import Messages, Prompt, Rollout

_IN_THE_WORKER = "megatron_rl.models.classifier"
_LOAD_SECONDS = 3600  # it may be a download
_FAILED_GROUPS_FOR_AN_OUTAGE = 4
_FOR_A_SERVER = ("served_name", "api_key_env", "attempts", "pause", "concurrency")
_FOR_A_LOADED_MODEL = ("device", "dtype", "batch_tokens")
_TRANSCRIPT_MARKS = ("branch", "inline", "is_error")


@dataclass(frozen=True)
class Classifier:
    model: str
    """A folder, or a name on the Hub. With `servers`, only its config and tokenizer are read."""
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    batch_tokens: int = 16384
    """In one forward pass, with the padding. A longer conversation goes alone."""
    chat_template: str | None = None
    raw: bool = False
    """Whether the texts are joined, with no template."""
    keep_reasoning: bool = True
    max_length: int | None = None
    overlong_score: float | None = None
    """Of a conversation beyond `max_length`. With None, that is a failure."""
    timeout: float = 300.0
    servers: Servers | None = None

    @classmethod
    def of(cls, mapping: dict[str, object], folder: Path) -> "Classifier":
        """Paths start from `folder`."""
        refuse_a_written_key(mapping)
        kinds = parameter_kinds(Servers) | parameter_kinds(cls) | {"served_name": str}
        del kinds["servers"]
        keys = checked(mapping, kinds, required=("model",))
        idle, where = (_FOR_A_LOADED_MODEL, "with") if "urls" in keys else (_FOR_A_SERVER, "without")
        if key := next((key for key in idle if key in keys), None):
            raise UserError(f"{key} has no effect {where} urls; remove it")
        if keys.get("raw") and "chat_template" in keys:
            raise UserError("raw: true uses no chat_template; remove one of the two")
        if any(keys.get(key, 1) <= 0 for key in ("batch_tokens", "max_length", "timeout")):
            raise UserError("batch_tokens, max_length and timeout must be positive")
        if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", keys.get("device", "cpu")):
            raise UserError("device must be cpu, cuda, or one GPU such as cuda:7")
        if "urls" in keys:
            own = {key: keys.pop(key) for key in ("urls", *_FOR_A_SERVER) if key in keys}
            name = own.pop("served_name", keys["model"])
            keys["servers"] = Servers(model=name, timeout=keys.get("timeout", Servers.timeout), **own)
            keys["servers"].check()
        if (path := folder / Path(keys["model"]).expanduser()).is_dir():
            keys["model"] = str(path.resolve())
        if "{" not in keys.get("chat_template", "{"):
            keys["chat_template"] = _read_template(folder / Path(keys["chat_template"]).expanduser())
        return cls(**keys)

    def conversation(self, prompt: Prompt, rollout: Rollout) -> Messages:
        """The prompt and every turn. A turn that the model went on with, after a prefill or inline text, is one."""
        asked = rollout.prompt if isinstance(rollout.prompt, list) else prompt.content  # an agent may have its own
        messages = [{"role": "user", "content": asked}] if isinstance(asked, str) else [*map(dict, asked)]
        turns = _joined(rollout.turns or [{"role": "assistant", "content": rollout.response or ""}])
        if messages[-1]["role"] == turns[0]["role"] == "assistant":
            prefill = messages.pop()["content"] or ""
            if prefill.strip() not in turns[0]["content"]:  # a sampled response has it already
                turns[0]["content"] = prefill + turns[0]["content"]
        elif self.raw and isinstance(asked, str) and asked.endswith(prompt.opening):
            turns[0]["content"] = turns[0]["content"].removeprefix(prompt.opening)
        for turn in turns:
            if turn["role"] == "assistant" and not self.keep_reasoning:
                turn["content"] = without_reasoning(turn["content"]).lstrip()
        if self.raw:  # as in TRL, a response follows a text prompt directly
            texts = (message["content"] or "" for message in messages + turns)
            is_one_text = isinstance(asked, str) and len(turns) == 1
            return [{"role": "user", "content": ("" if is_one_text else "\n\n").join(texts)}]
        return messages + turns


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read the chat_template {path} ({error}); give a Jinja file, or its text") from None


def _joined(turns: Messages) -> Messages:
    joined: Messages = []
    for turn in turns:
        last = joined[-1] if joined else {}
        is_open = last.get("role") == "assistant" and not last.get("tool_calls")
        goes_on = ("inline" in turn or turn["role"] == "assistant") and not turn.get("tool_calls")
        if is_open and goes_on and last.get("branch") == turn.get("branch"):
            last["content"] += turn["content"] or ""
        else:
            joined.append(turn | {"content": turn.get("content") or ""})
    return [{key: value for key, value in turn.items() if key not in _TRANSCRIPT_MARKS} for turn in joined]


class Classifiers:
    """A scorer's reward models. Rewards that name the same model, device and dtype share one copy of it."""

    def __init__(self, own_gpu: str | None) -> None:
        self._own_gpu = own_gpu
        self._hosts: dict[tuple[object, ...], _Host] = {}
        self._clients: dict[str, Client] = {}

    async def load(self, classifier: Classifier) -> None:
        """Raises `UserError` for a model that cannot score, and `Outage` if the Hub is down."""
        if isinstance(failure := await self._host(classifier).call("load", classifier), Failure):
            raise UserError(f"the classifier {classifier.model} {failure.cause}")

    async def score(self, classifier: Classifier, prompt: Prompt, rollouts: Sequence[Rollout]) -> list[float | Failure]:
        """Batches never mix groups: a score's rounding would then depend on timing, and a run would not repeat.

        Equal conversations are scored once, or an advantage would scale up the rounding between them.
        """
        conversations = [classifier.conversation(prompt, rollout) for rollout in rollouts]
        distinct = {repr(each): each for each in conversations}
        work = "encode" if classifier.servers else "score"
        try:
            results = await self._host(classifier).call(work, classifier, conversations=list(distinct.values()))
        except (UserError, Outage) as error:
            results = Failure(f"could not load its model: {error}")
        if isinstance(results, Failure):
            return [results] * len(rollouts)
        if classifier.servers is not None:
            results = await asyncio.gather(*(self._from_a_server(classifier.servers, each) for each in results))
        by_text = dict(zip(distinct, map(_finite, results), strict=True))
        return [by_text[repr(each)] for each in conversations]

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._hosts.values()))
        await asyncio.gather(*(each.close() for each in self._clients.values()))

    def _host(self, classifier: Classifier) -> "_Host":
        device = self._own_gpu if classifier.device in (None, "cuda") and self._own_gpu else classifier.device
        key = classifier.model, device, classifier.dtype, classifier.servers is None
        if key not in self._hosts:
            self._hosts[key] = _Host(device)
        return self._hosts[key]

    async def _from_a_server(self, servers: Servers, tokens: list[int] | float | Failure) -> float | Failure:
        """Token ids are sent, so that the server's own template and its reading of special tokens play no part."""
        if not isinstance(tokens, list):
            return tokens
        if repr(servers) not in self._clients:
            self._clients[repr(servers)] = Client(servers)
        client = self._clients[repr(servers)]
        body = {"model": servers.model, "input": tokens, "add_special_tokens": False, "use_activation": False}
        return await client.ask(functools.partial(_classify, client, body), "score from its classifier")


async def _classify(client: Client, body: dict[str, object], url: str) -> float | Problem:
    """vLLM's route. Without the activation, its `probs` are the head's own outputs."""
    root = url.rstrip("/").removesuffix("/classify").removesuffix("/v1")
    if isinstance(content := await client.post(f"{root}/classify", body), Problem):
        return content
    try:
        (item,) = json.loads(content)["data"]
        scores = [float(each) for each in item["probs"]]
    except (*NOT_AS_EXPECTED, OverflowError):
        return Problem("sent something other than a classification")
    return scores[0] if len(scores) == 1 else Problem(f"serves a model with {len(scores)} labels, and not one")


def _finite(score: float | Failure) -> float | Failure:
    if isinstance(score, Failure) or math.isfinite(score):
        return score
    return Failure(f"gave the score {score}; run its model in bfloat16 or float32")


class _Work(Call):
    """A call whose list comes back as it is. So does an error that the caller is to raise."""

    def start(self, function: Any) -> object:
        try:
            return function(**self.arguments)
        except (UserError, Outage) as error:
            return [error]

    def results(self, returned: Any) -> list[Any]:
        return returned or []


class _Host:
    """The process that holds one model. If it hangs or dies, the next call starts another."""

    def __init__(self, device: str | None) -> None:
        self._device, self._pool, self._queue = device, Pool(1), Queue(1, _FAILED_GROUPS_FOR_AN_OUTAGE)
        self._loaded: set[str] = set()
        """The settings that the present process has been checked with."""

    async def call(self, work: str, classifier: Classifier, **arguments: object) -> list[Any] | Failure:
        async def request() -> list[Any] | Failure:
            reply: list[Any] | Failure = []
            if repr(classifier) not in self._loaded:  # apart, since loading is outside the timeout
                reply = await self._call("load", classifier, _LOAD_SECONDS, {})
            if work != "load" and not isinstance(reply, Failure):
                reply = await self._call(work, classifier, classifier.timeout, arguments)
            self._loaded = set() if isinstance(reply, Failure) else {*self._loaded, repr(classifier)}
            return reply

        return await self._queue.run(request)

    async def close(self) -> None:
        await self._pool.close()

    async def _call(
        self, work: str, classifier: Classifier, timeout: float, arguments: dict[str, object]
    ) -> list[Any] | Failure:
        arguments = {"settings": classifier, "device": self._device, **arguments}
        reply = await self._pool.call(_Work(f"{_IN_THE_WORKER}:{work}", ".", arguments, 0), timeout)
        if isinstance(reply, list) and reply and isinstance(reply[0], Exception):
            raise reply[0]
        return reply
