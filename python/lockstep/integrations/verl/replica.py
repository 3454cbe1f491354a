"""Starts a replica's server on the devices of the workers that verl has given it."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from lockstep import InvalidArgument
from lockstep._ray.placement import Seat
from lockstep.integrations.verl import options, seeds
from lockstep.integrations.verl.server import LockstepServer, Role

# Requests that wait for a resume count as running calls, and must never keep the resume out.
_ANY_NUMBER = 1_000_000


def _seat_of(worker: object) -> Seat:
    """Runs in the worker, which holds the device for us."""
    context = ray.get_runtime_context()
    devices = context.get_accelerator_ids().get(get_platform().ray_resource_name())
    return Seat(context.get_node_id(), str(devices[0]) if devices else None)


def _variables(seats: list[Seat]) -> dict[str, str]:
    """The server reserves no device, and sees those of its node's workers in their order."""
    platform = get_platform()
    near = [seat.device for seat in seats if seat.device and seat.node_id == seats[0].node_id]
    return {
        **dict.fromkeys(platform.ray_noset_envvars(), "1"),
        **platform.rollout_env_vars(),
        platform.visible_devices_envvar(): ",".join(near),
    }


class LockstepReplica(RolloutReplica):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        options.check_rollout(self.config)

    async def launch_servers(self) -> None:
        is_policy = not (self.is_reward_model or self.is_teacher_model)
        if self.rollout_mode != RolloutMode.HYBRID and options.trains_adapter(self.model_config):
            raise InvalidArgument(
                "verl sends a LoRA adapter only to replicas on the trainer's own devices; set "
                "actor_rollout_ref.model.lora.merge=True"
            )
        asked: list[Any] = [worker.__ray_call__.remote(_seat_of) for worker in self.workers]
        seats = await asyncio.gather(*asked)
        counter = seeds.shared_counter() if is_policy else None
        role = Role(self.rollout_mode, self.replica_rank, seats, self.gpus_per_node, counter)
        kind = "server" if is_policy else "reward" if self.is_reward_model else "teacher"
        name = seeds.actor_name(f"{kind}_{self.replica_rank}{self.name_suffix}")
        server: Any = ray.remote(LockstepServer).options(
            name=name,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(seats[0].node_id, soft=False),
            runtime_env={"env_vars": _variables(seats)},
            max_concurrency=_ANY_NUMBER,
        )
        self._server_handle = server.remote(self.config, self.model_config, role)
        self.servers = [self._server_handle]
        await self._server_handle.launch.remote()
        # verl reaches only a reward model over HTTP. Other addresses just tell its replicas apart.
        has_http = self.is_reward_model or options.asks_for_http(self.config)
        self._server_address = await self._server_handle.serve_http.remote() if has_http else name
