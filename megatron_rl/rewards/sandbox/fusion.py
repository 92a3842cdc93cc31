"""A sandbox elsewhere: SandboxFusion's `POST /run_code`."""

import functools
import json
import time
from dataclasses import dataclass
from typing import Literal

import httpx

from megatron_rl.endpoints import is_plain_url
from megatron_rl.errors import Outage, UserError
from megatron_rl.rewards.sandbox.base import Limits, Outcome, encoded

_PAUSES = (0.5, 1.0)
"""Seconds before each further attempt."""
_SECONDS_TO_CONNECT, _SECONDS_IN_ITS_QUEUE = 10, 60
_REPLY_BYTES_AN_OUTPUT_BYTE = 12  # two streams, and JSON may spend six bytes on one


@dataclass(frozen=True)
class SandboxFusion:
    url: str
    """The server's address, with or without `/run_code`."""

    def __post_init__(self) -> None:
        if not is_plain_url(self.url):
            raise UserError("sandbox_url must be like http://127.0.0.1:8080, with no password or query; correct it")

    def __str__(self) -> str:
        return f"SandboxFusion at {self.url}"

    def check(self, limits: Limits) -> None:
        try:
            outcome = self.run("print(int(input()) * 7)", "6\n", limits)
        except Outage as error:
            raise UserError(f"{error}; start it, or correct sandbox_url") from None
        if outcome.status != 0 or outcome.stdout.strip() != "42":
            said = outcome.stderr.strip()[-200:] or outcome.stdout[:200]
            raise UserError(f"{self} does not run a one-line program ({said!r}); check it, seconds and memory_mb")

    def run(self, program: str, stdin: str, limits: Limits) -> Outcome:
        request = {
            "language": "python",
            "code": encoded(program).decode(),
            "stdin": encoded(stdin).decode(),
            "run_timeout": limits.seconds,
            "memory_limit_MB": limits.memory_mb,
        }
        pauses = list(_PAUSES)
        while True:
            try:
                return self._attempt(request, limits)
            except (httpx.HTTPError, Outage) as error:
                if not pauses:
                    raise Outage(f"{self} failed ({str(error) or type(error).__name__})") from error
                time.sleep(pauses.pop(0))

    def _attempt(self, request: dict[str, object], limits: Limits) -> Outcome:
        route = f"{self.url.rstrip('/').removesuffix('/run_code')}/run_code"
        patience, start, body = limits.seconds + _SECONDS_IN_ITS_QUEUE, time.monotonic(), bytearray()
        timeout = httpx.Timeout(patience, connect=_SECONDS_TO_CONNECT)
        with _client().stream("POST", route, json=request, timeout=timeout) as response:
            if response.status_code != 200:
                raise Outage(f"it answered {response.status_code}")
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > _REPLY_BYTES_AN_OUTPUT_BYTE * limits.output_bytes + 2**16:
                    return Outcome(None, "", "", min(limits.seconds, time.monotonic() - start), "output")
                if time.monotonic() - start > patience:
                    raise Outage(f"its reply took more than {patience:g} s")
        try:
            return _outcome(body, limits)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Outage("its reply is not SandboxFusion's") from None


def _outcome(body: bytearray, limits: Limits) -> Outcome:
    reply = json.loads(body)
    if reply["status"] == "SandboxError" or reply["run_result"]["status"] not in ("Finished", "TimeLimitExceeded"):
        raise Outage(f"it reports an error of its own: {str(reply.get('message'))[:200]!r}")
    result = reply["run_result"]
    streams = [encoded(str(result.get(name) or "")) for name in ("stdout", "stderr")]
    exceeded: Literal["time", "output"] | None = None
    if max(map(len, streams)) > limits.output_bytes:
        exceeded = "output"
    elif result["status"] == "TimeLimitExceeded":
        exceeded = "time"
    stdout, stderr = (data[: limits.output_bytes].decode(errors="replace") for data in streams)
    seconds = limits.seconds if exceeded == "time" else float(result.get("execution_time") or 0)
    return Outcome(None if exceeded else int(result["return_code"]), stdout, stderr, seconds, exceeded)


@functools.cache
def _client() -> httpx.Client:
    """Callers bound how many requests they make at once."""
    return httpx.Client(limits=httpx.Limits(max_connections=None))
