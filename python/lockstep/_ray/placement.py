"""Finds a seat for each rank of an engine: in the cluster, or in the caller's placement group."""

import contextlib
import contextvars
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from lockstep import _core
from lockstep._ray.layout import lay_out

_ACCELERATORS = {"cuda": "GPU", "torch:cuda": "GPU", "torch:npu": "NPU"}  # Ray's, by platform.
_SECONDS_FOR_A_GROUP = 10  # After that, another job has probably taken what was free.
_SECONDS_BETWEEN_LOOKS = 0.25
_BUNDLES_VARIABLE = "VLLM_RAY_BUNDLE_INDICES"
_SHARE_VARIABLE = "VLLM_RAY_PER_WORKER_GPUS"


@dataclass(frozen=True)
class Seat:
    node_id: str
    device: str | None = None
    """As in CUDA_VISIBLE_DEVICES, if it is known without asking an actor."""
    group: PlacementGroup | None = None
    """Where the rank claims its resources. Without one, somebody holds them for it already."""
    bundle: int = -1
    threads: int | None = None
    """Without a number, the engine's own option or default counts."""


_given_seats = contextvars.ContextVar[Sequence[Seat] | None]("seats", default=None)


@contextlib.contextmanager
def seated(seats: Sequence[Seat]) -> Iterator[None]:
    """An engine that starts in this block takes these seats, one for each rank in order."""
    token = _given_seats.set(seats)
    try:
        yield
    finally:
        _given_seats.reset(token)


@dataclass(frozen=True)
class Needs:
    """What an engine asks for."""

    replicas: int
    stages: int
    stage_size: int
    platform: str
    threads: int | None
    timeout: float

    @property
    def ranks(self) -> int:
        return self.replicas * self.stages * self.stage_size

    @property
    def resource(self) -> str:
        return _ACCELERATORS.get(self.platform, "CPU")

    @property
    def amount(self) -> float:
        """Of the resource, for each rank."""
        if self.resource == "CPU":
            return self.threads or 1
        text = os.getenv(_SHARE_VARIABLE) or "1"
        with contextlib.suppress(ValueError):
            if 0 < float(text) <= 1:
                return float(text)
        raise _core.InvalidArgument(f"{_SHARE_VARIABLE} is {text!r}, and not a share of one device")

    def actor_options(self, seat: Seat) -> dict[str, Any]:
        if seat.group is None:
            on_node = NodeAffinitySchedulingStrategy(seat.node_id, soft=False)
            return {"num_cpus": 0, "scheduling_strategy": on_node}
        claim = {self.resource: self.amount}
        return {
            "num_cpus": claim.pop("CPU", 0),
            "num_gpus": claim.pop("GPU", 0),
            "resources": claim,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(seat.group, seat.bundle),
        }


def held_resources() -> Mapping[str, float]:
    """What Ray has given to this task or actor."""
    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return {}
    held: Mapping[str, float] = ray.get_runtime_context().get_assigned_resources()
    return held


class Caller:
    """The driver, task or actor that starts an engine. Only its own thread can tell all this."""

    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self.node_id: str = context.get_node_id()
        self.group = ray.util.get_current_placement_group()
        self.seats = _given_seats.get()
        self._held = held_resources()
        self._devices = context.get_accelerator_ids()

    def own_seat(self, needs: Needs) -> Seat | None:
        """Rank 0 runs in the caller's process, so what the caller holds counts for it."""
        if needs.resource == "CPU":
            return Seat(self.node_id) if self._held.get("CPU", 0) >= needs.amount else None
        if not self._held.get(needs.resource):
            return None
        return Seat(self.node_id, str(self._devices[needs.resource][0]))


def node_addresses() -> dict[str, str]:
    return {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}


@dataclass(frozen=True)
class _Lot:
    """A node or a bundle, with the number of ranks that it can hold in all, and now."""

    seat: Seat
    capacity: int
    room: int

    @staticmethod
    def of(seat: Seat, total: float, free: float, needs: Needs) -> "_Lot":
        # A share of a device leaves room for others, not for more of our ranks.
        capacity = int(math.ceil(total) // math.ceil(needs.amount)) if total >= needs.amount else 0
        return _Lot(seat, capacity, min(capacity, int(round(free / needs.amount, 4))))


def _lots_of_cluster(needs: Needs) -> list[_Lot]:
    free = available_resources_per_node()
    return [
        _Lot.of(
            Seat(node["NodeID"]),
            node["Resources"].get(needs.resource, 0),
            free.get(node["NodeID"], {}).get(needs.resource, 0),
            needs,
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _chosen_bundles(count: int) -> list[int]:
    if not (text := os.getenv(_BUNDLES_VARIABLE)):
        return list(range(count))
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) < count for word in words):
        raise _core.InvalidArgument(
            f"{_BUNDLES_VARIABLE} is {text!r}, but the group's bundles are 0 to {count - 1}"
        )
    return list(dict.fromkeys(map(int, words)))


def _lots_of_group(group: PlacementGroup, needs: Needs) -> list[_Lot]:
    table, free = ray.util.placement_group_table(group), available_resources_per_node()
    lots = []
    for index in _chosen_bundles(len(table["bundles"])):
        seat = Seat(table["bundles_to_node_id"][index], group=group, bundle=index)
        name = (
            f"{needs.resource}_group_{index}_{group.id.hex()}"  # Ray's name for a bundle's share.
        )
        total = table["bundles"][index].get(needs.resource, 0)
        lots.append(_Lot.of(seat, total, free.get(seat.node_id, {}).get(name, 0), needs))
    return lots


class Placement:
    """Keeps the ranks' seats until `stack` closes."""

    def __init__(self, needs: Needs, caller: Caller, stack: contextlib.ExitStack) -> None:
        self._needs, self._caller, self._stack = needs, caller, stack
        self._own_seat = caller.own_seat(needs)

    def find(self, notify: Callable[[str], None]) -> Sequence[Seat]:
        """Waits for resources that others are using, but not for those that do not exist."""
        if self._caller.seats is not None:
            return self._checked(self._caller.seats)
        deadline, has_notified = time.monotonic() + self._needs.timeout, False
        while True:
            capacity, free = self._look()
            if self._lay_out(capacity) is None:
                raise _core.InvalidArgument(self._describe_lack("has room for", capacity))
            if (seats := self._choose(free)) and (seats := self._reserve(seats)):
                threads = int(self._needs.amount) if self._needs.resource == "CPU" else None
                return [replace(seat, threads=threads) for seat in seats]
            lack = self._describe_lack("has free room for", self._count(free))
            if time.monotonic() > deadline:
                raise _core.InvalidArgument(f"after a wait of {self._needs.timeout:g} s, {lack}")
            if not has_notified:
                notify(f"waiting for Ray, since {lack}")
                has_notified = True
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _checked(self, seats: Sequence[Seat]) -> Sequence[Seat]:
        if len(seats) != self._needs.ranks or seats[0].node_id != self._caller.node_id:
            raise _core.InvalidArgument(
                f"the engine needs {self._needs.ranks} seats, the first on this process's node"
            )
        return seats

    def _look(self) -> tuple[Counter[str], list[Seat]]:
        """How many ranks each node could ever hold, and the seats that are free now."""
        group = self._caller.group
        lots = _lots_of_group(group, self._needs) if group else _lots_of_cluster(self._needs)
        capacity = self._count([lot.seat for lot in lots for _ in range(lot.capacity)])
        free = [lot.seat for lot in lots for _ in range(lot.room)]
        return capacity, [self._own_seat, *free] if self._own_seat else free

    @staticmethod
    def _count(seats: Sequence[Seat]) -> Counter[str]:
        return Counter(seat.node_id for seat in seats)

    def _lay_out(self, room: Mapping[str, int]) -> list[str] | None:
        needs = self._needs
        return lay_out(room, self._caller.node_id, needs.replicas * needs.stages, needs.stage_size)

    def _choose(self, free: Sequence[Seat]) -> list[Seat] | None:
        room = self._count(free)
        on_node = {node: iter([seat for seat in free if seat.node_id == node]) for node in room}
        nodes = self._lay_out(room)
        return None if nodes is None else [next(on_node[node]) for node in nodes]

    def _reserve(self, seats: list[Seat]) -> list[Seat] | None:
        """All at once or not at all, so that two engines never hold half of what each needs."""
        kept, wanted = (seats[:1], seats[1:]) if self._own_seat else ([], seats)
        if self._caller.group or not wanted:
            return seats
        group = ray.util.placement_group(
            [{self._needs.resource: self._needs.amount} for _ in wanted],
            bundle_label_selector=[{"ray.io/node-id": seat.node_id} for seat in wanted],
        )
        if not group.wait(_SECONDS_FOR_A_GROUP):
            ray.util.remove_placement_group(group)
            return None
        self._stack.callback(ray.util.remove_placement_group, group)
        return kept + [Seat(s.node_id, group=group, bundle=i) for i, s in enumerate(wanted)]

    def _describe_lack(self, verb: str, room: Mapping[str, int]) -> str:
        needs, addresses = self._needs, node_addresses()
        source = "the caller's placement group" if self._caller.group else "the Ray cluster"
        counts = ", ".join(sorted(f"{count} on {addresses[node]}" for node, count in room.items()))
        return (
            f"the engine needs {needs.amount:g} {needs.resource} for each of {needs.ranks} ranks, "
            f"with the first on this process's node, {addresses[self._caller.node_id]}, but "
            f"{source} {verb} {counts or 'none'}"
        )
