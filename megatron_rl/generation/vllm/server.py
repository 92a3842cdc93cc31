"""The HTTP calls to one vLLM server."""

import asyncio
import base64
import contextlib
import functools
import json
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

from megatron_rl.errors import UserError
from megatron_rl.generation.protocol import Sampling
from megatron_rl.jsonl import JsonObject
from megatron_rl.rollout import Image

_TOKEN_ROUTE = "/inference/v1/generate"
ATTEMPTS = 5
"""How often one thing is tried in a row, with no progress."""
OLDEST_VERSION = "0.32"
LOADS_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
# The limit on one reply. vLLM describes itself in well under a megabyte, and a token in well under a kilobyte.
_REPLY_BYTES, _BYTES_FOR_A_TOKEN = 16 * 2**20, 4 * 2**10
_IDS_FOR_A_TOKEN = 256  # so many of a sampling set count as a token, which leaves each 16 bytes


class Fault(Exception):
    """A call failed in a way that need not last."""


class ErrorReply(Fault):
    """The server is there, and could not do it."""


class Unfit(Fault):
    """The server cannot take adapters, though it may take whole weights."""


class Sampled(NamedTuple):
    token: int
    logprob: float | None
    kept: np.ndarray | None = None
    """The ids that it was drawn from, as int32, if they were asked for."""


@dataclass(frozen=True)
class Description:
    logprobs_mode: str
    max_length: int
    dtype: str
    transfer_backend: str | None
    takes_seeds: bool
    """On a CPU, vLLM's engine dies when a seeded request's prompt is read in two chunks."""
    engines: int = 1
    """The data-parallel ranks behind this address. Each has its own prefix cache."""
    version: str = ""
    returns_masks: bool = False
    has_float32_head: bool = False
    max_adapter_rank: int = 0
    """0 unless it loads adapters while it runs, for whichever modules they name."""

    @property
    def is_too_old(self) -> bool:
        """A build from source may not know its version."""
        numbers = re.match(r"(\d+)\.(\d+)\.\d", self.version)
        return numbers is not None and [*map(int, numbers.groups())] < [*map(int, OLDEST_VERSION.split("."))]


@dataclass(frozen=True)
class Server:
    url: str
    timeout: float

    async def call(
        self, path: str, body: object = None, method: str = "POST", timeout: float | None = None
    ) -> JsonObject:
        async with self._answer(method, path, body, timeout or self.timeout) as answer:
            return answer or {}

    async def describe(self) -> Description:
        async with self._answer("GET", "/server_info?config_format=json", None, self.timeout) as info:
            config = info["vllm_config"]
            model, transfer = config["model_config"], config.get("weight_transfer_config") or {}
            dtype = model["dtype"].removeprefix("torch.")
            takes_seeds = "cpu" not in (
                config["device_config"].get("device"),
                info["vllm_env"].get("VLLM_TARGET_DEVICE"),
            )
            parallel = config["parallel_config"]
            serves_own_node = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
            overrides = model["hf_overrides"] if isinstance(model.get("hf_overrides"), dict) else {}
            lora = config.get("lora_config")
            loads_adapters = lora and not lora.get("target_modules") and info["vllm_env"].get(LOADS_ADAPTERS)
            return Description(
                logprobs_mode=model["logprobs_mode"],
                max_length=int(model["max_model_len"]),
                dtype=dtype,
                transfer_backend=transfer.get("backend"),
                takes_seeds=takes_seeds,
                engines=max(1, int(parallel["data_parallel_size_local" if serves_own_node else "data_parallel_size"])),
                version=str(info.get("system_env", {}).get("vllm_version", "")),
                returns_masks=bool(model.get("return_sampling_mask")),
                has_float32_head="float32" in (dtype, overrides.get("head_dtype")),
                max_adapter_rank=int(lora["max_lora_rank"]) if loads_adapters else 0,
            )

    async def label(self, timeout: float) -> str:
        """What its weights were last called. The engine answers between two steps, so this shows that it lives."""
        async with self._answer("GET", "/weight_info", None, timeout) as answer:
            return str(answer["weight_version"])

    async def set_label(self, label: str) -> None:
        await self.call("/update_weight_version", {"new_version": label})

    async def models(self) -> list[str]:
        """The names that a request may ask for, among them those of its adapters."""
        async with self._answer("GET", "/v1/models", None, self.timeout) as answer:
            return [str(card["id"]) for card in answer["data"]]

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._adapter_call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload_adapter(self, name: str) -> None:
        await self._adapter_call("/v1/unload_lora_adapter", {"lora_name": name})

    async def _adapter_call(self, path: str, body: JsonObject) -> None:
        """These answer in plain text. No refusal is a mistake, since merged weights can be sent instead."""
        try:
            async with asyncio.timeout(self.timeout), self._reply("POST", path, body, self.timeout, 0) as pieces:
                await _joined(pieces)
        except TimeoutError:
            raise Fault(f"{self.url} did not answer {path} in time") from None
        except UserError as refusal:
            raise ErrorReply(str(refusal).rpartition("; ")[0]) from None

    async def sample(
        self,
        prompt: list[int],
        count: int,
        sampling: Sampling,
        seed: int | None,
        stop_tokens: list[int],
        images: Sequence[Image] = (),
        engine: int | None = None,
        adapter: str | None = None,
        cache_salt: str | None = None,
        on_labels: Callable[[dict[int, str]], None] | None = None,
    ) -> AsyncGenerator[list[Sampled]]:
        """Tokens and their log-probs, as they come. Closing this aborts the request.

        With no `engine`, a data-parallel server chooses one. Only requests with the same `cache_salt` share cached
        prefixes. Before the last tokens, `on_labels` gets the weights' labels, by the token at which each begins.
        """
        params = {
            "max_tokens": count,
            "seed": seed,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p or 1.0,
            # Whatever is left out, the server takes from the model's generation config.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "stop_token_ids": stop_tokens,
            "logprobs": 0,
        }
        path, body = _generation_call(prompt, images, params, sampling.keeps_mask or on_labels is not None)
        if path != _TOKEN_ROUTE:
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        if adapter is not None:
            body["model"] = adapter
        if cache_salt is not None:
            body["cache_salt"] = cache_salt
        is_checked = not images
        # No limit on a read: a request may queue behind others for long, and the fleet watches the server.
        timeout, tokens = httpx.Timeout(self.timeout, read=None), len(prompt) + count
        if sampling.keeps_mask:
            tokens += count * sampling.top_k // _IDS_FOR_A_TOKEN
        async with self._reply("POST", path, body | {"stream": True}, timeout, tokens, engine, adapter) as pieces:
            async for line in _lines(pieces):
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise self._error(path, chunk["error"].get("code", 500), line)
                if not is_checked:
                    _check_expansion(self.url, chunk["prompt_token_ids"], prompt)
                    is_checked = True
                for choice in chunk["choices"]:
                    if on_labels is not None and (spans := choice.get("weight_versions")):
                        on_labels({int(span["start"]): str(span["version"]) for span in spans})
                    if choice["token_ids"]:
                        yield self._sampled(choice, path, sampling.keeps_mask)

    def _sampled(self, choice: JsonObject, path: str, with_sets: bool) -> list[Sampled]:
        tokens, given = choice["token_ids"], choice["logprobs"]
        logprobs = [each["logprob"] for each in given["content"]] if path == _TOKEN_ROUTE else given["token_logprobs"]
        if not with_sets:
            return list(map(Sampled._make, zip(tokens, logprobs, [None] * len(tokens), strict=True)))
        if (sets := choice.get("sampling_mask")) is None:
            raise UserError(
                f"{self.url} streams tokens without their sampling_mask; start a later vLLM there, or remove "
                "--rl-keep-sampling-mask"
            )
        if not all(token in ids and min(ids) >= 0 for token, ids in zip(tokens, sets, strict=True)):
            raise ValueError("a sampling_mask lacks its token, or has a negative id")
        return list(map(Sampled._make, zip(tokens, logprobs, (np.array(ids, np.int32) for ids in sets), strict=True)))

    async def score(self, tokens: list[int], model: str | None, images: Sequence[Image] = ()) -> list[float]:
        """The log-prob of each token but the first, at temperature 1."""
        path, body = _generation_call(tokens, images, {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0})
        async with self._answer("POST", path, body | {"model": model}, self.timeout, len(tokens)) as answer:
            if images:
                _check_expansion(self.url, answer["prompt_token_ids"], tokens)
            places = (answer if images else answer["choices"][0])["prompt_logprobs"]
            return [float(at[str(token)]["logprob"]) for token, at in zip(tokens[1:], places[1:], strict=True)]

    @contextlib.asynccontextmanager
    async def _answer(
        self, method: str, path: str, body: object, seconds: float, tokens: int = 0
    ) -> AsyncIterator[JsonObject]:
        """A whole JSON reply. The limit is on all of the call: httpx's own begins anew with each byte."""
        try:
            async with asyncio.timeout(seconds), self._reply(method, path, body, seconds, tokens) as pieces:
                yield json.loads(await _joined(pieces) or "null")
        except TimeoutError:
            raise Fault(f"{self.url} did not answer {path} in time") from None

    @contextlib.asynccontextmanager
    async def _reply(
        self,
        method: str,
        path: str,
        body: object,
        timeout: float | httpx.Timeout,
        tokens: int,
        engine: int | None = None,
        adapter: str | None = None,
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The body of a reply about so many tokens. An error in reading it, inside the block, is the server's."""
        headers = {"Accept-Encoding": "identity"}  # so that the bytes counted are the bytes kept
        if engine is not None:
            headers["X-data-parallel-rank"] = str(engine)
        # A client for each call: httpx's pool takes time quadratic in its connections, and there may be thousands.
        try:
            async with (
                httpx.AsyncClient(timeout=timeout, verify=_certificates(), trust_env=False) as client,
                client.stream(method, self.url + path, json=body, headers=headers) as reply,
            ):
                pieces = self._within(_REPLY_BYTES + _BYTES_FOR_A_TOKEN * tokens, reply, path)
                if not reply.is_success:
                    if reply.status_code == 404 and adapter is not None:  # as after a restart
                        raise ErrorReply(f"{self.url} no longer had the adapter that was pushed")
                    raise self._error(path, reply.status_code, (await _joined(pieces)).decode(errors="replace"))
                yield pieces
        except httpx.TimeoutException:
            raise Fault(f"{self.url} did not answer {path} in time") from None
        except httpx.HTTPError as error:
            raise Fault(f"{self.url} could not be reached, or hung up ({type(error).__name__})") from None
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise ErrorReply(f"{self.url} answered {path} as vLLM does not ({repr(error)[:300]})") from None

    async def _within(self, limit: int, reply: httpx.Response, path: str) -> AsyncIterator[bytes]:
        async for piece in reply.aiter_raw():
            if reply.num_bytes_downloaded > limit:
                raise ErrorReply(f"{self.url} answered {path} with over {limit // 2**20} MiB, as vLLM does not")
            yield piece

    def _error(self, path: str, status: int, text: str) -> Exception:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = json.loads(text.removeprefix("data: "))["error"]["message"]
        answer = f"{self.url} answered {path} with {status} ({' '.join(text.split())[:300]})"
        if status == 403 and path == _TOKEN_ROUTE:
            return UserError(f"{answer}; for images, sampling masks or a kept cache, start it with --enable-scale-out")
        if status == 404 and not path.startswith(("/v1/", _TOKEN_ROUTE)):
            return UserError(f"{answer}; start vLLM {OLDEST_VERSION} or later there, with VLLM_SERVER_DEV_MODE=1")
        if status in (401, 403):
            return UserError(f"{answer}; start it without --api-key, on a private network")
        if status in (400, 404, 405, 422):
            return UserError(f"{answer}; change the server's flags or the run's")
        return ErrorReply(answer)


def _generation_call(
    tokens: list[int], images: Sequence[Image], params: JsonObject, needs_token_route: bool = False
) -> tuple[str, JsonObject]:
    """Its path and body. An image goes as its file and one placeholder. The server expands the first placeholders,
    so any sampled ones stay tokens."""
    if needs_token_route and not images:  # OpenAI's routes have no field for sampling sets or labels
        return _TOKEN_ROUTE, {"token_ids": tokens, "sampling_params": params}
    if not images:
        return "/v1/completions", {"prompt": tokens, **params}
    short, parts, rest = [], [], tokens
    for image in images:
        start = rest.index(image.placeholder) - image.tokens.index(image.placeholder)
        short += [*rest[:start], image.placeholder]
        rest = rest[start + len(image.tokens) :]
        kind, data = "png" if image.data[1:4] == b"PNG" else "jpeg", base64.b64encode(image.data).decode()
        parts.append({"type": "image_url", "url": f"data:image/{kind};base64,{data}"})
    body = {"token_ids": short + rest, "content_parts": parts, "return_token_ids": True, "sampling_params": params}
    return _TOKEN_ROUTE, body


def _check_expansion(url: str, theirs: list[int], ours: list[int]) -> None:
    if theirs != ours:
        raise UserError(
            f"{url} makes {len(theirs)} tokens of a prompt with images, which differ from the trainer's {len(ours)}; "
            "give it the run's size and do_image_splitting in --mm-processor-kwargs"
        )


async def _joined(pieces: AsyncIterator[bytes]) -> bytes:
    return b"".join([piece async for piece in pieces])


async def _lines(pieces: AsyncIterator[bytes]) -> AsyncIterator[str]:
    """Only a line feed ends one. A token's text may hold Unicode's other line breaks, which JSON leaves as they are."""
    unfinished = bytearray()
    async for piece in pieces:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            yield (unfinished + end).decode()
            unfinished.clear()
        unfinished += rest


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def pause_after(failures: int, timeout: float) -> float:
    """The pause doubles each time. Those between all attempts add up to less than a twentieth of the timeout."""
    return timeout / 600 * 2**failures
