"""What makes Transformer Engine's Python code take this CPU for an H100."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch
import transformer_engine.common

from megatron_rl.device import transformer_engine as offer
from tests.te_on_cpu import extension

_H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="stand-in", total_memory=2**33)
_TOLD_OF_CUDA = ("transformer_engine.", "megatron.core.optimizer.cpu_offloading.")


def adapt():
    sys.modules["transformer_engine_torch"] = extension
    transformer_engine.common.load_framework_extension = lambda framework: None
    for name in ("onnx", "onnx.defs", "onnxscript"):  # imported for an export that nothing here uses
        sys.modules.setdefault(name, mock.MagicMock(__spec__=ModuleSpec(name, None)))
    torch.cuda.get_device_properties = lambda device=None: _H100
    torch.cuda.current_device = lambda: 0
    torch.Tensor.is_cuda = property(_is_cuda)
    offer.has_gpu = lambda: True


def _is_cuda(tensor):
    """True for those callers alone: torch and this project would go on to call real kernels."""
    return sys._getframe(1).f_globals["__name__"].startswith(_TOLD_OF_CUDA) and not hasattr(tensor, "is_offloaded")
