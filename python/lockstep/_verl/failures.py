"""Tells other engines of an update that failed before this engine knew which of them take part.

The failing rank leaves a notice in torch's store, and ranks that wait for it look there. Each rank
also counts the updates that have failed, and only ranks with equal counts meet. A rank that tries
again therefore never joins the earlier attempt of the others.
"""

import contextlib
import json
import os
import time
from collections.abc import Collection
from pathlib import Path

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from lockstep._verl.peers import describe_error, rebuild_error


def _store() -> Store:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def _start_of_process() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


class _Failures:
    def __init__(self) -> None:
        self.count = 0

    def announce(self, error: BaseException) -> None:
        key = self._key()
        self.count += 1
        if dist.is_initialized():
            notice = [dist.get_rank(), time.time(), describe_error(error)]
            with contextlib.suppress(dist.DistError):  # Then nobody can wait for us there.
                _store().append(key, json.dumps(notice) + "\n")  # type: ignore[attr-defined]
                # append() returns at once. This round trip makes sure that the notice has arrived.
                _store().check([key])

    def check(self, ranks: Collection[int]) -> None:
        """Raises the error of one of these ranks, if its update has failed."""
        if not _store().check([self._key()]):
            return
        for rank, when, error in map(json.loads, _store().get(self._key()).splitlines()):
            # The store keeps the notices of the processes that torchrun has replaced.
            if rank in ranks and when > _start_of_process():
                raise rebuild_error(rank, error) from None

    def _key(self) -> str:
        return f"lockstep/failed-updates/{self.count}"


failures = _Failures()
"""There is one for the whole process, since its notices outlast the engine that failed."""
