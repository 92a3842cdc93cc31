"""Token ids as text, if the run's tokenizer can be found on this machine."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_rl.diagnosis.branch import read_config


class TokenText:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __call__(self, tokens: list[int]) -> str:
        return self._decode(tokens) if self._decode else "".join(f"<{token}>" for token in tokens)

    @functools.cached_property
    def _decode(self) -> Callable[[list[int]], str] | None:
        for path in filter(Path.is_file, self._candidates()):
            try:
                from tokenizers import Tokenizer

                return functools.partial(Tokenizer.from_file(str(path)).decode, skip_special_tokens=False)
            except Exception:  # the library raises no narrower kind
                continue
        return None

    def _candidates(self) -> Iterator[Path]:
        for pattern in ("hf/iter_*", "checkpoints/iter_*/tokenizer", "iter_*/tokenizer"):
            yield from self._folder.glob(f"{pattern}/tokenizer.json")
        if isinstance(model := read_config(self._folder).get("hf_model"), str):
            yield Path(model, "tokenizer.json")
            with contextlib.suppress(ImportError, ValueError):  # a folder that is gone is no name on the Hub
                from huggingface_hub import try_to_load_from_cache

                if isinstance(cached := try_to_load_from_cache(model, "tokenizer.json"), str):
                    yield Path(cached)
