"""How long a prompt's responses are likely to be, so that the longest can start first and the tail is short."""

from megatron_rl.rollout import Prompt

_WEIGHT_OF_THE_LATEST = 0.05


class ExpectedLengths:
    """A row's last length, or else the running mean of its environment. Only the order of starting follows from it."""

    def __init__(self) -> None:
        self._of_rows: dict[tuple[str, int], int] = {}
        self._of_environments: dict[str, float] = {}

    def note(self, env_id: str, row: int, tokens: int) -> None:
        """`tokens` were sampled in the longest episode of its group."""
        self._of_rows[env_id, row] = tokens
        mean = self._of_environments.get(env_id, tokens)
        self._of_environments[env_id] = mean + _WEIGHT_OF_THE_LATEST * (tokens - mean)

    def of(self, prompt: Prompt) -> float:
        return self._of_rows.get((prompt.env_id, prompt.row), self._of_environments.get(prompt.env_id, 0.0))
