"""What the replicas of a Ray Data stage must have in common, whenever and wherever they start."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import ray
from ray.data import DataContext
from ray.experimental import internal_kv

from lockstep import _core


class Accord:
    """The first replica of a stage's run to give a value sets it for all, in Ray's own store."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._stage = None
        if ray.is_initialized():
            run = (
                ray.get_runtime_context().get_job_id(),
                DataContext.get_current().dataset_logger_id,
            )
            described = json.dumps([run, options], default=str)
            self._stage = hashlib.sha256(described.encode()).hexdigest()
        self._known: dict[str, str] = {}

    def settle(self, what: str, own: str) -> str:
        if what not in self._known and self._stage is not None:
            key = f"lockstep/{self._stage}/{what}"
            internal_kv._internal_kv_put(key, own, overwrite=False)
            self._known[what] = internal_kv._internal_kv_get(key).decode()
        return self._known.setdefault(what, own)

    def require(self, what: str, own: str, remedy: str) -> None:
        if (first := self.settle(what, own)) != own:
            raise _core.InvalidArgument(
                f"this replica's {what} is {own}, but the stage's first had {first}, so a row's "
                f"result would depend on where it ran; {remedy}"
            )
