"""The rollouts that this rank holds, cut into pieces: what all ranks learn of them, and what is sent to be computed."""

import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from megatron_rl.envs.images import Vision, required
from megatron_rl.packing.pieces import Piece, pieces_of, work_keys
from megatron_rl.packing.plan import Packer, Plan
from megatron_rl.packing.shapes import Shape
from megatron_rl.packing.stems import marks_of
from megatron_rl.rollout import Group, Image, Rollout
from megatron_rl.runtime.heartbeat import HEARTBEAT


class HeldRollouts:
    def __init__(
        self,
        groups: list[Group],
        packer: Packer,
        vision: Vision | None,
        rank: int,
        has_gradient: Callable[[Rollout], bool],
        masks_cut_off: bool,
    ) -> None:
        self._packer, self._vision, self._rank = packer, vision, rank
        self._has_gradient, self._masks_cut_off = has_gradient, masks_cut_off
        self._encoded = functools.cache(self._encode)  # equal images become one object, which travels once
        self._pieces: dict[tuple[int, int, int], Piece] = {}
        self.shapes: list[Shape] = []
        self.marks: list[tuple[int, int, int, int]] = []
        for group in groups:
            self._add(group)

    def outgoing(self, plans: list[Plan]) -> dict[int, list[tuple[Shape, Piece]]]:
        """By the replica that computes them."""
        outgoing = defaultdict(list)
        for plan in plans:
            mine = plan.forest.shapes["holder"] == self._rank
            shapes = map(Shape._make, plan.forest.shapes[mine].tolist())
            for shape, replica in zip(shapes, plan.replicas[mine].tolist(), strict=True):
                outgoing[replica].append((shape, self._pieces[shape.group, shape.member, shape.piece]))
        return outgoing

    def _add(self, group: Group) -> None:
        packer, prompts = self._packer, dict[bytes, int]()
        for member, rollout in enumerate(group.rollouts):
            loss_tokens = 0 if self._masks_cut_off and rollout.finish_reason == "length" else rollout.loss_tokens
            shape = Shape(group.index, member, 0, 0, 1, loss_tokens, False, bool(rollout.correct), self._rank)
            if not (loss_tokens and self._has_gradient(rollout)):
                self.shapes.append(shape)
                continue
            rollout.images = tuple(map(self._encoded, rollout.images))
            keys = work_keys(rollout, np.array(rollout.prompt_tokens))
            for piece in pieces_of(_for_training(rollout), packer.max_tokens if packer.share_prompts else 0):
                prompt = keys[: piece.prompt_length]
                if (name := prompt.tobytes()) not in prompts:
                    prompts[name] = len(prompts)
                    if packer.share_prompts:
                        self.marks += [(group.index, prompts[name], *mark) for mark in marks_of(prompt)]
                self._pieces[group.index, member, piece.number] = piece
                self.shapes.append(
                    shape._replace(
                        prompt=prompts[name],
                        prompt_length=len(prompt),
                        response_length=piece.rows - len(prompt) + 1,
                        loss_tokens=piece.loss_tokens,
                        has_gradient=True,
                        piece=piece.number,
                        pieces=piece.count,
                    )
                )

    def _encode(self, image: Image) -> Image:
        HEARTBEAT.beat()
        return required(self._vision).encode(image)  # one from Megatron's engine has its features already


def _for_training(rollout: Rollout) -> Rollout:
    """Without its text and dataset row, which need not travel."""
    return Rollout(
        rollout.prompt_tokens,
        rollout.response_tokens,
        loss_mask=rollout.loss_mask,
        logprobs=rollout.logprobs,
        advantage=rollout.advantage,
        routes=rollout.routes,
        notes=rollout.notes,
        token_notes=rollout.token_notes,
        old_logprobs=rollout.old_logprobs,
        images=rollout.images,
        forks=rollout.forks,
        sampling_mask=rollout.sampling_mask,
    )
