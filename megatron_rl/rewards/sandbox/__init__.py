"""Running a model's Python where it can do no harm: under bubblewrap on this machine, or on a SandboxFusion server."""

from megatron_rl.errors import UserError
from megatron_rl.rewards.sandbox.base import Limits, Outcome, Sandbox
from megatron_rl.rewards.sandbox.bubblewrap import Bubblewrap

__all__ = ["Limits", "Outcome", "Sandbox", "open_sandbox"]


def open_sandbox(url: str | None = None, processes: int | None = None, temp_mb: int | None = None) -> Sandbox:
    """Bubblewrap, or with a `url` SandboxFusion. Nothing runs yet: `check` says whether it works."""
    given = {name: value for name, value in (("processes", processes), ("temp_mb", temp_mb)) if value is not None}
    if url is None:
        return Bubblewrap(**given)
    if given:
        raise UserError(f"{next(iter(given))} goes only with bubblewrap; remove it, and set that limit on the server")
    from megatron_rl.rewards.sandbox.fusion import SandboxFusion  # its HTTP client is slow to import

    return SandboxFusion(url)
