"""Which of a CPU run's tensors would be on the GPU. A mark on the storage says so, and `Tensor.device` shows it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_rl.device import machine
from megatron_rl.device.cpu import as_cuda
from megatron_rl.device.patching import replace, wrap

DEVICE = torch.device("cpu")
"""Equal to any CPU device, so nothing behaves otherwise. It is told from the host by its identity."""


def is_on_device(tensor: Tensor) -> bool:
    is_special = tensor.is_sparse or type(tensor) not in (Tensor, torch.nn.Parameter)  # gradients, FP8 weights
    return is_special or hasattr(tensor.untyped_storage(), "is_on_device")


def mark(tensor: Tensor) -> Tensor:
    if not is_on_device(tensor):
        tensor.untyped_storage().is_on_device = True
    return tensor


def swap_everywhere(original: Any, other: Any, *packages: str) -> None:
    """Also where a module has imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(packages) and module is not None:
            vars(module).update({key: other for key, value in vars(module).items() if value is original})


def track_placement(copied: Callable[[Tensor, bool], None]) -> None:
    """`copied` hears of each copy between host and device, and of whether the host waits for it."""

    def names_device(target: Any) -> bool:
        return target is DEVICE or as_cuda._on_host(target) is not target

    def moved(tensor: Tensor, to_device: bool, waits: bool) -> Tensor:
        if is_on_device(tensor) == to_device:
            return tensor
        copied(tensor, waits)
        with torch.utils._python_dispatch._disable_current_modes():
            return mark(tensor.clone()) if to_device else tensor.clone()

    def placing(factory: Callable[..., Tensor], uploads: bool) -> Callable[..., Tensor]:
        def make(*args: Any, **kwargs: Any) -> Tensor:
            tensor = factory(*args, **kwargs)
            if not names_device(kwargs.get("device")):
                return tensor
            return moved(tensor, True, waits=True) if uploads else mark(tensor)

        return make

    def moving(to: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def move(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            target = kwargs.get("device", args[0] if args else None)
            if isinstance(target, int | str | torch.device):
                tensor = moved(tensor, names_device(target), waits=not kwargs.get("non_blocking"))
            return to(tensor, *args, **kwargs)

        return move

    def marking(apply: Callable[..., Any]) -> Callable[..., Any]:
        def applying(module: Any, *args: Any, **kwargs: Any) -> Any:
            for tensor in (*apply(module, *args, **kwargs).parameters(), *module.buffers()):
                mark(tensor)
            return module

        return applying

    wrap("torch.nn:Module._apply", marking)  # a model is moved or cast only on its way to the device
    for name in as_cuda._FACTORIES:
        wrap(f"torch:{name}", lambda factory, name=name: placing(factory, uploads=name.endswith("tensor")))
    wrap("torch:Tensor.to", moving)
    replace("torch:Tensor.cuda", lambda tensor, *args, non_blocking=False, **_: moved(tensor, True, not non_blocking))
    replace("torch:Tensor.cpu", lambda tensor: moved(tensor, False, waits=True))
    for name in ("tolist", "numpy"):
        wrap(f"torch:Tensor.{name}", lambda read: lambda tensor, **kwargs: read(moved(tensor, False, True), **kwargs))
    wrap("torch:Tensor.device", lambda own: property(lambda t: DEVICE if is_on_device(t) else own.__get__(t)))
    # The dispatcher of experts copies its counts without blocking, and then waits for an event.
    wrap(
        "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",
        lambda move: (
            lambda value, **options: move(
                moved(value, False, waits=False) if torch.is_tensor(value) else value, **options
            )
        ),
    )
    swap_everywhere(machine.current_device, lambda: DEVICE, "megatron_rl.")
