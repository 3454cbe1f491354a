"""The end of a replica that lives in verl's workers, and hands it the trainer's weights."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from lockstep import InvalidArgument
from lockstep._convert.adapters import config_json
from lockstep._engine.hosts import cause_of
from lockstep.integrations.verl.buckets import Packer
from lockstep.integrations.verl.options import check_rollout
from lockstep.integrations.verl.seeds import actor_name

_Tensors = AsyncIterator[tuple[str, torch.Tensor]]


class LockstepRollout(BaseRollout):
    """Every worker has one, and a replica's first speaks for all.

    verl gives each worker whole tensors, and the engine passes each rank its share of them.
    """

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        check_rollout(self.config)
        size = self.config.tensor_model_parallel_size * self.config.data_parallel_size
        size *= self.config.pipeline_model_parallel_size
        place, rank_in_replica = divmod(int(os.environ["RANK"]), size)
        self.replica_rank = place if replica_rank == -1 else replica_rank
        self.is_leader_rank = rank_in_replica == 0

    @property
    def _server(self) -> Any:
        """It starts after the workers."""
        return ray.get_actor(actor_name(f"server_{self.replica_rank}"))

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(  # type: ignore[override]
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        global_steps: int | None = None,
        peft_config: Any = None,
        base_sync_done: bool = False,
    ) -> None:
        if wire_format != "named_tensors":
            raise InvalidArgument(f"the checkpoint engine sends {wire_format}, not whole tensors")
        adapter = config_json(peft_config) if peft_config and base_sync_done else None
        tensors = ensure_async_iterator(weights)  # type: ignore[no-untyped-call]
        try:
            if self.is_leader_rank:
                await self._update(self._server, tensors, adapter, global_steps)
        finally:
            # Each tensor comes from a collective, in which the other workers would go on waiting.
            async for _ in tensors:
                pass

    async def _update(
        self, server: Any, tensors: _Tensors, adapter: str | None, step: int | None
    ) -> None:
        ticket, on_gpu = await server.begin_update.remote(os.getpid(), adapter)
        size = self.config.checkpoint_engine.update_weights_bucket_megabytes << 20
        with contextlib.closing(Packer(size, on_gpu)) as packer:
            try:
                async for name, tensor in tensors:
                    if not packer.has_room_for(tensor):
                        await server.put_bucket.remote(ticket, packer.take())
                    packer.add(name, tensor)
                await server.put_bucket.remote(ticket, packer.take())
                await server.commit_update.remote(ticket, step)
            except BaseException as error:
                await server.abandon_update.remote(ticket, cause_of(error))
                raise
