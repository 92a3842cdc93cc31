"""What a checkpoint holds beside Megatron's weights, optimizer and schedule."""

import base64
import dataclasses
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from megatron_rl.jsonl import JsonObject
from megatron_rl.storage.files import Damaged, read_json, write_json


@dataclass(frozen=True)
class Identity:
    """What a run is made of. Paths are left out, so that its files may move."""

    architecture: JsonObject
    models: dict[str, str]
    """The models' digests, by role."""
    data: dict[str, str]
    """The training data's digests, by environment."""
    settings: JsonObject
    start_step: int | None
    """The step of the Megatron checkpoint that the run started from, whose folder may since have gained later ones."""


type PromptId = tuple[str, int]
"""An environment's `env_id`, and a position in its order of prompts."""


@dataclass(frozen=True)
class Retired:
    """One environment's retired rows, and where passing over them has brought it. See rollouts/retirement.py."""

    rows: bytes
    """A bit for each row, the highest bit of a byte first."""
    next_place: int
    """The first place in its order of prompts that is neither drawn nor passed over."""
    drawn: tuple[tuple[int, str, int], ...]
    """(Turn, env_id, place) of its groups that started early or are owed."""

    def stored(self) -> JsonObject:
        return vars(self) | {"rows": base64.b64encode(zlib.compress(self.rows)).decode()}

    @classmethod
    def read(cls, record: JsonObject) -> "Retired":
        drawn = tuple((turn, env_id, place) for turn, env_id, place in record["drawn"])
        return cls(zlib.decompress(base64.b64decode(record["rows"])), record["next_place"], drawn)


@dataclass(frozen=True)
class Backlog:
    """Where the rollout batches so far depart from the data's order, as when groups are taken as they finish."""

    owed: tuple[PromptId, ...] = ()
    """Prompts that were passed over, and are still to be trained on."""
    taken: tuple[PromptId, ...] = ()
    """Prompts that were trained on before their turn."""
    retired: dict[str, Retired] = field(default_factory=dict)
    """By environment. Empty in a run that has never had `--rl-retire-at`."""

    def after(self, in_turn: Collection[PromptId], trained_on: Collection[PromptId]) -> "Backlog":
        asked, given = {*self.owed, *in_turn}, {*self.taken, *trained_on}
        return Backlog(tuple(sorted(asked - given)), tuple(sorted(given - asked)), self.retired)

    def only(self, env_ids: Collection[str]) -> "Backlog":
        owed, taken = (tuple((name, at) for name, at in part if name in env_ids) for part in (self.owed, self.taken))
        retired = {
            name: dataclasses.replace(own, drawn=tuple(each for each in own.drawn if each[1] in env_ids))
            for name, own in self.retired.items()
            if name in env_ids
        }
        return Backlog(owed, taken, retired)

    def stored(self) -> JsonObject:
        retired = {name: own.stored() for name, own in self.retired.items()}
        return {"owed": self.owed, "taken": self.taken, **({"retired": retired} if retired else {})}

    @classmethod
    def read(cls, record: JsonObject) -> "Backlog":
        retired = {name: Retired.read(own) for name, own in record.get("retired", {}).items()}
        return dataclasses.replace(cls(**record), retired=retired)


@dataclass(frozen=True)
class Position:
    """Where a run is in its data. Every draw is a function of this, the seed and the step, so no RNG state is saved."""

    collection: int = 0
    """How many rollout batches are used up, and so the current one's number. `state.json` has it under this name."""
    prompts: dict[str, int] | None = None
    """How many prompts the used-up rollout batches took from each environment."""
    began_at: int | None = None
    """Steps done when the current rollout batch was sampled; None if it is yet to be."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The current rollout batch's metrics."""
    backlog: Backlog = Backlog()
    next_backlog: Backlog = Backlog()
    """`backlog` is the one before the current rollout batch, and `next_backlog` the one after it."""

    def at(self, iteration: int, steps_per_rollout_batch: int) -> "Position":
        if self.began_at is not None and iteration - self.began_at >= steps_per_rollout_batch:
            return Position(self.collection + 1, backlog=self.next_backlog)
        return Position(self.collection, backlog=self.backlog) if self.began_at in (None, iteration) else self


@dataclass(frozen=True)
class RunState:
    iteration: int
    has_optimizer: bool
    position: Position
    collection_files: list[int]
    """The number of groups in each file that holds a part of the current rollout batch."""
    identity: Identity

    def write(self, folder: Path) -> None:
        record = dataclasses.asdict(self)
        record["position"] |= {name: getattr(self.position, name).stored() for name in ("backlog", "next_backlog")}
        write_json(folder / "state.json", record)

    @classmethod
    def read(cls, folder: Path) -> "RunState | None":
        """None for a checkpoint that Megatron wrote alone."""
        if not folder.is_dir():
            return None
        record = read_json(path := folder / "state.json") or {}
        try:
            backlogs = {name: Backlog.read(own) for name, own in record["position"].items() if name.endswith("backlog")}
            record.update(position=Position(**record["position"] | backlogs), identity=Identity(**record["identity"]))
            return cls(**record)
        except (KeyError, TypeError, AttributeError, ValueError, zlib.error) as error:
            raise Damaged(f"{path} is missing or damaged ({error})") from None
