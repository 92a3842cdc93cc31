"""`--rl-generator-ranks`: what such a rank does in place of training, and how a training rank reaches them."""

import functools
import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.utils import unwrap_model
from megatron.training.global_vars import get_run_config

from megatron_rl.device.patches.two_worlds import group_of_both
from megatron_rl.errors import RankLost
from megatron_rl.generation.megatron.generator import EngineGenerator, EngineSettings
from megatron_rl.generation.megatron.inference_model import InferenceLayout, InferenceModel, Refittable
from megatron_rl.generation.ranks import channel
from megatron_rl.generation.ranks.client import RankGenerator
from megatron_rl.generation.ranks.dispatch import Reach
from megatron_rl.generation.ranks.server import EngineServer
from megatron_rl.generation.ranks.weights import WeightLink
from megatron_rl.rollouts.offload import Memory, Offloader
from megatron_rl.rollouts.policy import Policy
from megatron_rl.runtime.console import Console
from megatron_rl.runtime.heartbeat import HEARTBEAT
from megatron_rl.runtime.ranks import ReplicaGroup
from megatron_rl.runtime.sides import Sides


@dataclass(frozen=True)
class GeneratorRanks:
    sides: Sides
    engine: EngineSettings
    layout: InferenceLayout
    memory: Memory
    sends_changes: bool

    @property
    def engines(self) -> int:
        config = self.layout.model_config
        return self.sides.generators // (config.tensor_model_parallel_size * config.pipeline_model_parallel_size)

    def connect(self, policy: Policy, replicas: dist.ProcessGroup, leads: bool, prompts: int) -> RankGenerator:
        """On every training rank. One that `leads` its replica plays episodes, for its share of so many prompts."""
        reach = Reach.of(replicas.rank(), min(replicas.size(), prompts), self.engines) if leads else Reach()
        found = {engine: self.sides.look_up(f"engine/{engine}") for engine in reach.engines}

        def connect(engine: int, deliver: channel.Deliver) -> channel.Channel:
            rank, address = found[engine]
            try:
                return channel.connect(address, deliver)
            except OSError as error:
                raise RankLost(f"generator rank {rank} is not at {address.host}:{address.port} ({error})") from None

        push = functools.partial(self._link().send, Refittable(unwrap_model(policy.chunks)))
        return RankGenerator(reach, self._slots, connect, push, lambda engine: found[engine][0])

    def serve(self, console: Console) -> None:
        """On a generator rank, until the run is over."""
        config = get_run_config()
        if config.train.exit_signal_handler:  # the training ranks hear of it, save, and then end this loop
            HEARTBEAT.stop_on(config.train.exit_signal, lambda: None)
        self._initialise()
        separate = InferenceModel(self.layout, [])
        if separate.lacks_multicast and dist.get_rank() == 0:
            console.warn_from_any_rank("generation's collectives go over NCCL, as NVLink's multicast cannot carry them")
        groups = unwrap_model(separate.model).pg_collection
        replica = ReplicaGroup.among(groups.dp.rank())
        rooms = [0.0] * dist.get_world_size()  # the ranks of an engine must make the same choices
        dist.all_gather_object(rooms, Offloader(self.memory, [], None).room_for_cache_gb(stays=False))
        engine = EngineGenerator(separate.model, self.engine.fitted_to(min(rooms)))
        receive = functools.partial(self._link().receive, separate.target)
        server = EngineServer(engine, self._slots, replica, replica.is_alone, receive, HEARTBEAT.beat)
        if replica.leads:
            address = channel.listen(os.environ["MASTER_ADDR"], server.deliver)
            self.sides.publish(f"engine/{groups.dp.rank()}", (self.sides.rank, address))
        server.run()
        engine.close()

    @property
    def _slots(self) -> int:
        return self.engine.setup.inference_dynamic_batching_max_requests

    def _link(self) -> WeightLink:
        sides = self.sides
        join = functools.partial(group_of_both, sides.part("both"), sides.rank, sides.trainers + sides.generators)
        return WeightLink(self.layout, join, sides.trainers, self.sends_changes)

    def _initialise(self) -> None:
        """Among the generator ranks, and in their layout. `initialize_megatron` would take training's, and open W&B."""
        sides, run, model = self.sides, get_run_config(), self.layout.model_config
        torch.cuda.set_device(0 if run.dist.external_gpu_device_mapping else run.dist.local_rank)
        dist.init_process_group(
            run.dist.distributed_backend,
            store=sides.part("generators"),
            rank=sides.rank - sides.trainers,
            world_size=sides.generators,
            timeout=timedelta(minutes=run.dist.distributed_timeout_minutes),
        )
        parallel_state.initialize_model_parallel(
            model.tensor_model_parallel_size,
            model.pipeline_model_parallel_size,
            expert_model_parallel_size=model.expert_model_parallel_size,
            expert_tensor_parallel_size=model.expert_tensor_parallel_size,
            distributed_timeout_minutes=run.dist.distributed_timeout_minutes,
            order="tp-cp-ep-pp-dp" if self.layout.pipeline_before_data else "tp-cp-ep-dp-pp",
            create_gloo_process_groups=False,
        )
        model_parallel_cuda_manual_seed(
            run.rng.seed, run.rng.te_rng_tracker, run.rng.inference_rng_tracker, self.engine.graphs is not None
        )
