"""`megatron-rl train`, with a stopwatch and a profiler around its steps or its decoding, or on the CPU's stand-ins.

Each measurement is added at once to a JSON Lines file, so a crash in the profiler loses no time that was taken before.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed.ours import train
from benchmarks.stages.traces import summarise
from megatron_rl.device.patching import nothing, wrap

WINDOWS = "windows.jsonl"
"""In the working folder."""
_TRACED_TOKENS = 32


class Window:
    """A stretch of the run, from and to a moment at which the device has nothing left to do."""

    def __init__(self, is_traced: bool) -> None:
        import torch

        from megatron_rl.device.machine import has_gpu, synchronise

        self._synchronise, self._profiler, self._has_gpu = synchronise, None, has_gpu()
        synchronise()
        if is_traced:
            # On a GPU this also records the host's calls to CUDA. Recording its operators too would slow it down.
            kinds = torch.profiler.ProfilerActivity
            self._profiler = torch.profiler.profile(activities=[kinds.CUDA if self._has_gpu else kinds.CPU])
            self._profiler.start()
        self._started = time.perf_counter()

    def close(self, **facts: float) -> None:
        self._synchronise()
        record: dict[str, Any] = {"seconds": time.perf_counter() - self._started, **facts}
        if self._profiler is not None:
            self._profiler.stop()
            with tempfile.TemporaryDirectory(dir=".") as folder:
                self._profiler.export_chrome_trace(path := f"{folder}/trace.json")
                events = json.loads(Path(path).read_text(errors="replace"), strict=False)["traceEvents"]
            record["trace"] = summarise(events, self._has_gpu)
        with open(WINDOWS, "a") as file:
            print(json.dumps(record), file=file)


class StepWatch:
    """A window from the start of each step to the start of the next."""

    def __init__(self, traced_step: int) -> None:
        self._traced_step, self._steps, self._window = traced_step, itertools.count(1), None

    def before_each_step(self) -> None:
        if self._window is not None:
            self._window.close(steps=1)
        self._window = Window(next(self._steps) == self._traced_step)


class DecodingWatch:
    """A window in the middle of each generation phase, when every prompt has been read and no response has ended.

    A traced one is shorter but has the same centre, so that on average its steps read as much of the cache.
    """

    def __init__(self, traced_step: int, requests: int, new_tokens: int) -> None:
        self._traced_step, self._requests, self._new_tokens = traced_step, requests, new_tokens
        self._steps, self._watching = itertools.count(1), iter(())

    def before_each_step(self) -> None:
        self._is_traced, self._watching = next(self._steps) == self._traced_step, None

    def around(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def stepping(generator: Any) -> Any:
            self._watching = self._watching or self._watch(generator)
            next(self._watching, None)
            return step(generator)

        return stepping

    def _watch(self, generator: Any) -> Iterator[None]:
        """Yields for each of the engine's steps."""
        earlier, middle, reach = generator.tokens_sampled, self._new_tokens / 2, self._new_tokens / 4
        if self._is_traced:
            reach = min(reach, _TRACED_TOKENS / 2)

        def mean_length() -> float:
            return (generator.tokens_sampled - earlier) / self._requests

        while mean_length() < middle - reach:
            yield
        first, steps, window = mean_length(), 0, Window(self._is_traced)
        while mean_length() < middle + reach:
            steps += 1
            yield
        tokens = round((mean_length() - first) * self._requests)
        window.close(steps=steps, tokens=tokens, mean_length=(first + mean_length()) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stand-ins", action="store_true")
    parser.add_argument("--traced-step", type=int)
    parser.add_argument("--decoding", type=int, nargs=2, metavar=("REQUESTS", "NEW_TOKENS"))
    parser.add_argument("command", choices=["train"])
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    watch: StepWatch | DecodingWatch | None = None
    if args.traced_step:
        watch = DecodingWatch(args.traced_step, *args.decoding) if args.decoding else StepWatch(args.traced_step)

    def patch() -> None:
        if args.stand_ins:
            from tests import gpu_on_cpu

            gpu_on_cpu.graphs()
        if isinstance(watch, DecodingWatch):
            wrap("megatron_rl.generation.megatron.generator:EngineGenerator.step", watch.around)

    train(args.flags, watch.before_each_step if watch else nothing, patch)


if __name__ == "__main__":
    main()
