"""A checkpoint engine for standalone replicas. All of verl's own need GPUs or RDMA."""

import asyncio
from pathlib import Path

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("files")
class Files(CheckpointEngine):
    def __init__(self, bucket_size, folder, is_master=False):
        self.path, self.is_master = Path(folder) / "weights.pt", is_master

    @classmethod
    def build_topology(cls, trainers, receivers, metadata):
        return {}, {}

    def prepare(self):
        pass

    def init_process_group(self):
        pass

    def finalize(self):
        if self.is_master:
            self.path.unlink()

    async def send_weights(self, weights, global_steps=None):
        tensors = dict(weights)
        if self.is_master:
            torch.save(tensors, self.path.with_suffix(".draft"))
            self.path.with_suffix(".draft").rename(self.path)

    async def receive_weights(self, global_steps=None):
        while not self.path.exists():
            await asyncio.sleep(0.05)
        for pair in torch.load(self.path).items():
            yield pair
