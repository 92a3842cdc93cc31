"""The policy on vLLM servers: where its weights come from, and the check that they arrive."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL.Image
from megatron.core.utils import unwrap_model
from torch import Tensor

from megatron_rl.envs.images import Vision, read_images
from megatron_rl.errors import Outage, UserError
from megatron_rl.generation.protocol import Request, Sampling
from megatron_rl.generation.vllm.fleet import VllmSettings
from megatron_rl.generation.vllm.generator import VllmGenerator
from megatron_rl.generation.vllm.transfer import Adapted
from megatron_rl.models.lora import gather_adapters
from megatron_rl.models.weights import gather_layers
from megatron_rl.rollouts.policy import Policy
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT

_PROBE_TOKENS = 16
_PROBE_SET = 20  # within a set of one token, any weights would agree
_LATER_PROBE_SECONDS = 20  # it may queue behind long responses
_EMBEDDING, _HEAD = ".embed_tokens.weight", "lm_head.weight"


def remote_generator(
    vllm: VllmSettings, policy: Policy, sampling: Sampling, seed: int, vision: Vision | None, console: Console
) -> VllmGenerator:
    ranks, dtype, chunks = policy.ranks, policy.chunks[0].config.params_dtype, unwrap_model(policy.chunks)

    def with_tied_head(layer: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in HEARTBEAT.beating(layer):
            yield name, tensor
            # A backend may keep its own packed copy of a tied head, which it renews only when given that name.
            if name.endswith(_EMBEDDING) and vllm.model.config.tie_word_embeddings:
                yield _HEAD, tensor

    def layers(merges_adapters: bool = True) -> Iterator[Iterable[tuple[str, Tensor]]]:
        yield from map(with_tied_head, gather_layers(vllm.model, chunks, merges_adapters))
        yield vllm.model.with_vision_tower(()) if ranks.rank == 0 else ()

    def adapters() -> dict[str, Tensor]:
        return gather_adapters(chunks, lambda value: ranks.deliver({0: [value]}))  # no other rank needs them

    adapted = Adapted(lambda: layers(merges_adapters=False), adapters) if vllm.lora else None
    check = _Check(vllm, policy, sampling, seed, vision, console)
    return VllmGenerator(
        vllm, layers, dtype, ranks, HEARTBEAT.beat, console.warn, lambda: HEARTBEAT.stopping, check, adapted
    )


@dataclass
class _Check:
    """Each server samples a few tokens, and the trainer scores them.

    After pushes 1, 2, 4, 8 and so on: at the first, the weights may be those that the server started with. A server
    that has never passed is asked after every push. Others are not, since a busy one may keep the trainer waiting.
    """

    vllm: VllmSettings
    policy: Policy
    sampling: Sampling
    seed: int
    vision: Vision | None
    console: Console
    pushes: int = 0
    has_passed: set[str] = field(default_factory=set)

    def __call__(self, generator: VllmGenerator) -> None:
        self.pushes += 1
        is_scheduled = self.pushes.bit_count() == 1
        due = {url for url in self.vllm.urls if is_scheduled or url not in self.has_passed}
        if not due:
            return
        vllm, policy, ranks, is_first = self.vllm, self.policy, self.policy.ranks, self.pushes == 1
        # Where no log-probs fit, plain sampling still shows whether the weights arrived.
        sampling, head = (self.sampling, policy.head) if vllm.logprobs_modes else (Sampling(), policy.head.plain())
        if sampling.keeps_mask:
            sampling = dataclasses.replace(sampling, top_k=_PROBE_SET, top_p=0.0)
        prompt = policy.probe_prompt(vllm.max_length)
        request = Request(-1, prompt, min(_PROBE_TOKENS, vllm.max_length - len(prompt)), sampling, self.seed)
        if self.vision is not None and self.vision.is_in_use and ranks.rank == 0:
            request = _with_image(request, self.vision, vllm.max_length)
        seconds = vllm.timeout if is_first else _LATER_PROBE_SECONDS
        probes = ranks.gather(generator.probe(request, seconds, due, is_first) if ranks.rank == 0 else [])[0]
        sampled = [(probe, policy.largest_gap(probe.rollout, head)) for probe in probes if probe.rollout]
        gaps = [gap for _, gap in sampled]
        reason = "a server's log-probs with the adapter were not the trainer's"  # vLLM skips what it cannot adapt
        if max(gaps, default=0) > policy.tolerance and generator.distrust_adapters(reason):
            self.pushes -= 1
            self(generator)
            return
        for probe, gap in sampled:
            self._judge(probe.url, probe.dtype, gap)
        if is_first and gaps:
            servers = f"{len(gaps)} of {len(vllm.urls)} vLLM servers"
            self.console.say(f"checked {servers}: log-probs differ from the trainer's by at most {max(gaps):.1e}")
        if len(gaps) < len(probes) and is_scheduled and not any(ranks.gather(HEARTBEAT.stopping)):
            faults = "; ".join(probe.fault for probe in probes if probe.rollout is None)
            if is_first and not gaps:
                raise Outage(f"no vLLM server gave a sample to check its weights by: {faults}")
            self.console.warn(f"pushed weights are unchecked until a later push, for lack of a sample: {faults}")

    def _judge(self, url: str, dtype: str, gap: float) -> None:
        """A server that has never agreed with the trainer is set up wrongly. One that has gets a warning."""
        if gap <= self.policy.tolerance:
            self.has_passed.add(url)
            return
        fault = f"after a push, log-probs on {url} are {gap:.3g} off the trainer's; {self._advice(dtype)}"
        if url not in self.has_passed:
            raise UserError(fault)
        self.console.warn(fault)

    def _advice(self, dtype: str) -> str:
        if dtype != (own := self.policy.dtype_name):
            return f"it runs in {dtype}, so start it with --dtype {own}"
        sees = self.vision is not None and self.vision.is_in_use
        processor = ", and with the run's image settings in --mm-processor-kwargs" if sees else ""
        return f"start it on {self.vllm.model.name}, with no quantisation and no change to the config{processor}"


def _with_image(request: Request, vision: Vision, max_length: int) -> Request:
    """A picture of noise, which shows any difference in how a server scales it, if there is room for one."""
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 900, 3), dtype=np.uint8))
    image = vision.encode(*read_images(noise, Path()))
    (before, after), marks = vision.frame, (image.placeholder, vision.video_placeholder)
    prompt = [*before, *image.tokens, *after, *(token for token in request.prompt_tokens if token not in marks)]
    fits = len(prompt) + request.max_new_tokens <= max_length
    return dataclasses.replace(request, prompt_tokens=prompt, images=(image,)) if fits else request
