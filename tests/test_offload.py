"""Memory that moves between the phases. On a CPU the storages are really emptied, so a use in between would show."""

import contextlib
import functools
import gc
import importlib.machinery
import json
import sys
import types

import pytest
import torch

from megatron_rl.device.offload import HostCopies, storages_of
from megatron_rl.device.patching import wrap
from tests import gpu_on_cpu
from tests.disturb import at, terminate, together
from tests.launcher import read_lines, train, untimed
from tests.test_graphs import GRAPHS
from tests.test_layouts import OVERLAP, exported
from tests.test_resume import LIVE

OPTIMIZER, WEIGHTS = "--rl-offload-optimizer-during-inference", "--rl-offload-inference-model-weights"
SEPARATE, CACHE = "--rl-inference-tensor-model-parallel-size 1", "--rl-kv-cache-management-mode"


@pytest.fixture
def flags(model, coin_env):
    steps = "--grpo-iterations 1 --train-iters 3 --rl-partial-rollouts --rl-generation-lag 1 --rl-reward-workers 1"
    return "--hf-model", model, "--langrl-env-config", coin_env, LIVE, steps


def note_what_is_held(path):
    from megatron.core.utils import unwrap_model

    from megatron_rl.training.worker import Worker

    def held(tensors):
        return any(tensor.untyped_storage().nbytes() for tensor in tensors)

    worker = next(each for each in gc.get_objects() if type(each) is Worker)
    if torch.distributed.get_rank() == 0:
        (adam,) = worker.live._offloader._optimizers
        line = {
            "moments": held(state["exp_avg"] for state in adam.state.values()),
            "gradients": held(each.main_grad for each in unwrap_model(worker.model[0]).parameters()),
            "inference weights": held(worker.live._separate.model.parameters()),
            "cache": held([worker.live._generator._context.memory_buffer]),
        }
        with path.open("a") as file:
            print(json.dumps(line), file=file)


def watching(path):
    note = functools.partial(note_what_is_held, path)
    return together(gc.unfreeze, at("engine step", 12, note), at("update", 2, note))


def assert_identical(run, plain):
    assert untimed(run) == untimed(plain)
    assert all(torch.equal(tensor, exported(plain, 3)[name]) for name, tensor in exported(run, 3).items())


# With a lag, how far each of two replicas gets depends on timing.
@pytest.mark.parametrize(
    ("ranks", "more"), [(1, ""), (2, f"--bf16 {OVERLAP} --rl-generation-lag 0")], ids=["float32", "sharded bf16"]
)
def test_each_phase_holds_only_its_own_and_no_bit_changes(out, tmp_path, flags, ranks, more):
    flags += (SEPARATE, more)
    plain = train(tmp_path / "plain", *flags, ranks=ranks)
    run = train(out, *flags, OPTIMIZER, WEIGHTS, f"{CACHE} offload", ranks=ranks, before=watching(tmp_path / "held"))
    assert_identical(run, plain)
    held = sorted(sorted(name for name in line if line[name]) for line in read_lines(tmp_path / "held"))
    assert held == [["cache", "inference weights"], ["gradients", "moments"]]


def test_a_signal_during_generation_saves_the_optimizer_that_was_away(out, tmp_path, model, coin_env):
    flags = "--hf-model", model, "--langrl-env-config", coin_env, LIVE, "--grpo-iterations 1 --train-iters 3"
    flags += ("--eval-iters 0",)
    assert "from step 1" in train(out, *flags, OPTIMIZER, before=at("engine step", 10, terminate)).out
    assert_identical(train(out, *flags, OPTIMIZER), train(tmp_path / "plain", *flags))


def test_host_copies_keep_views_and_wrapped_data():
    whole = torch.arange(12.0)
    view, wrapper = whole[4:].view(2, 4), torch.zeros(1).as_subclass(type("Quantised", (torch.Tensor,), {}))
    wrapper.codes, step = torch.ones(5, dtype=torch.uint8), torch.tensor(3.0)
    copies = HostCopies()
    copies.take(storages_of([whole, view, wrapper, step]).values())
    assert copies.bytes == 53 and not whole.untyped_storage().nbytes() and step == 3
    copies.give_back()
    assert view.tolist() == [[4, 5, 6, 7], [8, 9, 10, 11]] and wrapper.codes.sum() == 5


def with_memory_saver(path):
    """torch_memory_saver's three calls, as Megatron's engine makes them too."""

    def note(*words):
        with path.open("a") as file:
            print(json.dumps(words), file=file)

    def region(tag, enable_cpu_backup):
        note(tag, "region", enable_cpu_backup)
        return contextlib.nullcontext()

    from megatron.core.inference.contexts import dynamic_context

    calls = {name: functools.partial(lambda name, tag: note(tag, name), name) for name in ("pause", "resume")}
    module = sys.modules["torch_memory_saver"] = types.ModuleType("torch_memory_saver")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_memory_saver", None)
    dynamic_context.torch_memory_saver = module.torch_memory_saver = types.SimpleNamespace(region=region, **calls)
    dynamic_context.HAVE_TORCH_MEMORY_SAVER, dynamic_context.device_memory_summary = True, str


def test_under_graphs_the_memory_saver_pauses_cache_and_weights(out, tmp_path, flags):
    before = together(gpu_on_cpu.graphs, functools.partial(with_memory_saver, tmp_path / "calls"))
    run = train(out, *flags, GRAPHS, SEPARATE, WEIGHTS, f"{CACHE} offload --eval-iters 0", before=before)
    assert [line["inference/graph_captures"] for line in run.steps] == [1, 1, 1]
    calls = read_lines(tmp_path / "calls")
    tags = {tag for tag, *_ in calls}
    assert len(tags) == 2
    for tag in tags:
        first, *rest = (words for own, *words in calls if own == tag)
        assert first == ["region", True] and rest == [["pause"], *[["resume"], ["pause"]] * (len(rest) // 2)]


def with_free_bytes(count, path):
    def noting(build):
        def building(self, model, settings):
            path.write_text(str(settings.setup.inference_dynamic_batching_buffer_size_gb * 2**30))
            build(self, model, settings)

        return building

    wrap("megatron_rl.rollouts.offload:free_memory_bytes", lambda _: lambda: count)
    wrap("megatron_rl.generation.megatron.generator:EngineGenerator.__init__", noting)


@pytest.mark.parametrize(
    ("free", "more", "size"),
    [
        (10**6, "", 500_000),
        (10**6, f"{CACHE} recompute", 800_000),
        (10**9, "", (16 * 256 + 32) * 512),  # all that 16 requests could fill
        (10, "", (256 + 32) * 512),  # one sequence
        (10, "--inference-dynamic-batching-buffer-size-gb 0.5", 2**29),
    ],
)
def test_the_cache_takes_its_share_of_the_free_memory(out, tmp_path, flags, free, more, size):
    train(out, *flags, "--train-iters 1", more, before=functools.partial(with_free_bytes, free, tmp_path / "size"))
    assert float((tmp_path / "size").read_text()) == pytest.approx(size)
