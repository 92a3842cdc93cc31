"""Shows that `make test-plain-kernels` has the C++ kernels off. The file's name keeps it out of `make test`."""

import functools
from pathlib import Path

from megatron_rl.device.cpu.native import library
from megatron_rl.device.patching import wrap
from tests.launcher import train
from tests.test_generation import SMALL

WATCHED = {
    "kernels loaded": "megatron_rl.device.cpu.native.library:_load",
    "fused layer built": "megatron_rl.device.cpu.dense_layer:DenseLayer.__init__",
    "decoded through Megatron": "megatron_rl.models.attention:BinSelfAttention.flash_decode_and_prefill",
}


def note_calls(folder):
    def noting(name, function):
        return lambda *args, **kwargs: Path(folder, name).touch() or function(*args, **kwargs)

    for name, target in WATCHED.items():
        wrap(target, functools.partial(noting, name))


def test_a_run_has_no_kernels_and_decodes_through_megatrons_layer(out, tmp_path, model, env):
    assert library.lack() == f"{library.SWITCH} is 0"
    before = functools.partial(note_calls, tmp_path)
    train(out, "--hf-model", model, "--langrl-env-config", env, SMALL, "--train-iters 1", before=before)
    assert [name for name in WATCHED if (tmp_path / name).exists()] == ["decoded through Megatron"]
