"""What a run saves of its models: checkpoints, and exports of the policy and of those that train beside it."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model
from megatron.training import get_wandb_writer, training
from megatron.training.callbacks import CallbackContext
from megatron.training.global_vars import get_run_config

from megatron_rl.device.offload import release_pinned_memory
from megatron_rl.device.patches.background_writes import BackgroundWrites
from megatron_rl.errors import UserError
from megatron_rl.metrics.progress import NothingToTrainOn
from megatron_rl.metrics.record import keep_last
from megatron_rl.models.export import with_the_policys_tokenizer, write_export
from megatron_rl.models.huggingface import HuggingFaceModel
from megatron_rl.models.lora import Lora, gather_adapters, write_adapter
from megatron_rl.models.weights import gather_weights
from megatron_rl.rollouts.data_cursor import DataCursor, write_groups
from megatron_rl.rollouts.live import Interrupted, TooManyFailures
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import Ranks
from megatron_rl.storage.bank import Bank
from megatron_rl.storage.checkpoints import EXPORT_FILES, CheckpointFolder, iteration_name
from megatron_rl.storage.files import write_atomically
from megatron_rl.storage.hub import Pushes
from megatron_rl.storage.state import Identity, RunState
from megatron_rl.training.auxiliary import LoadedModel

if TYPE_CHECKING:
    from megatron_rl.training.terms import Terms


@dataclass(frozen=True)
class Export:
    model: HuggingFaceModel
    interval: int
    """The last iteration is exported too."""
    adapter: Lora | None = None
    """If set, only the adapters are."""
    keep_last: int | None = None
    repository: str | None = None
    """On the Hub, where each export of the policy is pushed."""

    def begin_pushing(self, output_dir: Path, ranks: Ranks, warn: Callable[[str], None]) -> Pushes | None:
        if self.repository is None or ranks.rank != 0:
            return None
        return Pushes(self.repository, output_dir, warn, HEARTBEAT.beat, lambda: HEARTBEAT.stopping)

    def write(
        self,
        policy: list[MegatronModule],
        output_dir: Path,
        iteration: int,
        ranks: Ranks,
        auxiliary: Iterable[LoadedModel] = (),
        pushes: Pushes | None = None,
    ) -> None:
        """Every rank calls this. The policy goes last, so that the others are there once it is."""
        release_pinned_memory()
        name, roots = iteration_name(iteration), ["hf"]
        for each in auxiliary:
            if each.optimizer is not None and (model := each.huggingface) is not None:
                model.companion_files = with_the_policys_tokenizer(model.companion_files, self.model.companion_files)
                roots.append(f"hf_{each.name}")
                _write_whole(model, unwrap_model(each.chunks), output_dir / roots[-1] / name, ranks)
        chunks, folder = unwrap_model(policy), output_dir / "hf" / name
        if self.adapter is None:
            _write_whole(self.model, chunks, folder, ranks)
        else:
            adapters = gather_adapters(chunks, ranks.gather)
            if ranks.rank == 0:
                write_adapter(self.adapter, self.model, adapters, folder, chunks[0].config.params_dtype)
        if pushes is not None:
            pushes.add(folder)
        if ranks.rank == 0 and self.keep_last and (pushes is None or pushes.wait(but_for=self.keep_last)):
            for root in roots:
                keep_last(output_dir, root, self.keep_last)
        if self.repository is not None:
            ranks.gather(None)  # the others wait on the host, where there is no timeout


def _write_whole(model: HuggingFaceModel, chunks: list[MegatronModule], folder: Path, ranks: Ranks) -> None:
    tensors = HEARTBEAT.beating(gather_weights(model, chunks))
    write_export(model, tensors, folder, chunks[0].config.params_dtype, ranks.rank, ranks.gather)


@dataclass(frozen=True)
class Checkpointing:
    in_background: bool = False
    keep_last: int | None = None
    keep_every: int | None = None
    """With neither, all are kept."""
    interval_minutes: float = 0.0
    """After so long without a checkpoint, one is saved. 0 is never."""
    export_files: dict[str, bytes] = field(default_factory=dict)
    """Those that go beside exported weights, if they are not the starting model's own. Checkpoints keep them."""


@dataclass
class Saving:
    """A whole checkpoint: the run's own state, the auxiliary models', Megatron's of the policy, and then the commit."""

    context: CallbackContext
    settings: Checkpointing
    identity: Identity
    cursor: DataCursor
    ranks: Ranks
    auxiliary: Mapping[str, LoadedModel]
    bank: Bank | None
    pushes: Pushes | None = None

    def __post_init__(self) -> None:
        config = get_run_config()
        self._folder = CheckpointFolder(Path(config.checkpoint.save))
        self._started_at = self._saved_at = self.context.train_state.iteration
        self._saved_when, self._timed_step = time.monotonic(), -1
        self._background = None
        if self.settings.in_background:
            self._background = BackgroundWrites(timedelta(minutes=config.dist.distributed_timeout_minutes))

    def save_unless_saved(self, iteration: int) -> None:
        if iteration > self._saved_at:
            context = self.context
            flops = context.train_state.num_floating_point_operations_so_far
            training.save_checkpoint(iteration, context.model, context.optimizer, context.scheduler, flops)

    def is_due(self) -> bool:
        """Whether the interval in minutes has passed. Every rank calls this, and goes by the first one's clock."""
        if not (minutes := self.settings.interval_minutes):
            return False
        return self.ranks.gather(time.monotonic() - self._saved_when >= 60 * minutes)[0]

    def save_timed(self, iteration: int) -> None:
        """A checkpoint that later timed ones replace."""
        self._timed_step = iteration
        self.save_unless_saved(iteration)

    def check(self, wait: bool) -> None:
        """Raise the error of a save that went on in the background."""
        if self._background is not None:
            self._background.check(wait)

    def wait(self) -> None:
        """Every rank waits here until rank 0 has committed the last save, and pushed the last export."""
        self.check(wait=True)
        if self.pushes is not None:
            self.pushes.finish()
        self.ranks.gather(None)

    @contextlib.contextmanager
    def if_sampling_ends_the_run(self, iteration: int) -> Iterator[None]:
        """The weights are still those of `iteration` steps, so nothing that was learned is lost."""
        try:
            yield
        except (TooManyFailures, NothingToTrainOn, Interrupted) as ending:
            self.save_unless_saved(iteration)
            self.wait()
            if isinstance(ending, Interrupted):
                if wandb := get_wandb_writer():
                    wandb.finish()
                raise SystemExit(0) from None
            has_trained = iteration > self._started_at
            again = f"the same command continues from step {iteration}" if has_trained else "run it again"
            raise UserError(f"{ending}, then {again}") from None

    def save(self, iteration: int, save_policy: Callable[[], object], packed: "Terms | None") -> None:
        """`save_policy` is Megatron's own save. `packed` is stored too if steps on it are left."""
        self.check(wait=True)  # two copies of the state may not fit in host memory
        release_pinned_memory()
        self._write_state(iteration, packed)
        if self.ranks.rank == 0 and iteration == self._timed_step:
            self._folder.mark_as_timed(iteration)
        with self._background.deferring() if self._background else contextlib.nullcontext():
            for model in self.auxiliary.values():
                model.save(iteration)
            save_policy()
        if get_run_config().checkpoint.ckpt_format == "torch":
            self._folder.sync_legacy_files(iteration)
        self.ranks.gather(None)
        self._saved_at, self._saved_when = iteration, time.monotonic()
        if self.ranks.rank == 0 and self._background is not None:
            self._folder.point_trackers_at_the_latest()  # Megatron takes the save for done
            self._background.afterwards(lambda: self._commit(iteration))
        elif self.ranks.rank == 0:
            self._commit(iteration)

    def _write_state(self, iteration: int, packed: "Terms | None") -> None:
        folder, position, files = self._folder.staging(iteration), self.cursor.for_checkpoint(iteration), []
        if position.began_at is not None and packed is not None:
            files = write_groups(folder, packed.groups_to_store(), self.ranks)
        if self.ranks.rank == 0:
            has_optimizer = self.context.optimizer is not None and get_run_config().checkpoint.save_optim
            RunState(iteration, has_optimizer, position, files, self.identity).write(folder)
            for name, content in self.settings.export_files.items():
                write_atomically(folder / EXPORT_FILES / name, content)
        self.ranks.gather(None)  # the folder marks the checkpoint as incomplete, before any of it exists

    def _commit(self, iteration: int) -> None:
        self._folder.commit(iteration)
        self._folder.point_trackers_at_the_latest()
        HEARTBEAT.checkpoint = iteration
        HEARTBEAT.report("running")
        keep_last, keep_every = self.settings.keep_last, self.settings.keep_every
        self._folder.prune(keep_last or (1 if keep_every else None), keep_every)
        if self.bank is not None:
            self.bank.compact(iteration)
