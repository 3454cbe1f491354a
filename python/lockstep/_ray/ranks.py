"""The actors that hold an engine's seats, and run its workers."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from lockstep import _core
from lockstep._ray.placement import Needs, Seat, node_addresses

_VISIBLE_DEVICES = {"GPU": "CUDA_VISIBLE_DEVICES", "NPU": "ASCEND_RT_VISIBLE_DEVICES"}
_PASSED_ON = ("LOCKSTEP_LOG_LEVEL", "LOCKSTEP_CPU_ISA")
_LEAST_SECONDS_TO_START = 120  # A short timeout is meant for collectives, not for Python's start.
_SECONDS_TO_EXIT = 3


class LockstepRank:
    """The worker is a child of this actor, and ends when the actor does."""

    def device(self, resource: str) -> str | None:
        devices = ray.get_runtime_context().get_accelerator_ids().get(resource)
        return str(devices[0]) if devices else None

    def run(self, rank: int, assignment: bytes, variables: Mapping[str, str]) -> str | None:
        os.environ.update(variables)
        return _core.run_placed_rank(rank, assignment)


def _gist(error: BaseException) -> str:
    """Ray's message has lines of ids, then the cause, and then guesses, which it also logs."""
    return str(error).strip().rpartition("\n")[2].strip().partition(". ")[0]


class Ranks:
    """Keeps the actors until `stack` closes. Rank 0's only claims what the caller uses."""

    def __init__(self, needs: Needs, seats: Sequence[Seat], stack: contextlib.ExitStack) -> None:
        self._needs, self._seats = needs, seats
        self._addresses = node_addresses()
        self._actors: dict[int, Any] = {}
        self._runs: list[concurrent.futures.Future[str | None]] = []
        stack.callback(self._end)
        actor_class: Any = ray.remote(LockstepRank)
        for rank, seat in enumerate(seats):
            if rank > 0 or seat.group is not None:
                self._actors[rank] = actor_class.options(**needs.actor_options(seat)).remote()
        self._devices = [self._await_device(rank) for rank in range(len(seats))]

    def places(self) -> list[dict[str, Any]]:
        """What the engine must know of each rank's seat."""
        return [
            {
                "address": self._addresses[seat.node_id],
                "node": self._node(rank),
                "device": self._device_index(rank),
                "threads": seat.threads,
            }
            for rank, seat in enumerate(self._seats)
        ]

    def start(self, assignments: Sequence[bytes], on_end: Callable[[str | None], None]) -> None:
        """`on_end` gets the cause of each death, and None once all workers have ended."""

        def report(rank: int, run: concurrent.futures.Future[str | None]) -> None:
            if error := run.exception():
                on_end(f"the actor of rank {rank} on {self._node(rank)} died: {_gist(error)}")
            elif death := run.result():
                on_end(f"{death} on {self._node(rank)}")
            elif all(map(_has_ended_quietly, self._runs)):
                on_end(None)

        for rank, assignment in enumerate(assignments, 1):
            run = self._actors[rank].run.remote(rank, assignment, self._variables(rank))
            self._runs.append(run.future())
        for rank, run in enumerate(self._runs, 1):
            run.add_done_callback(functools.partial(report, rank))

    def _node(self, rank: int) -> str:
        node_id = self._seats[rank].node_id
        return f"the Ray node {self._addresses[node_id]} ({node_id[:8]})"

    def _await_device(self, rank: int) -> str | None:
        if rank not in self._actors:
            return self._seats[rank].device
        seconds = max(self._needs.timeout, _LEAST_SECONDS_TO_START)
        try:
            device = ray.get(
                self._actors[rank].device.remote(self._needs.resource), timeout=seconds
            )
        except RayError as error:
            cause = f"it has had {seconds:g} s" if isinstance(error, GetTimeoutError) else error
            raise _core.EngineError(
                f"the actor of rank {rank} cannot start on {self._node(rank)}: {cause}"
            ) from error
        return self._seats[rank].device or device

    def _device_index(self, rank: int) -> int | None:
        device, variable = self._devices[rank], _VISIBLE_DEVICES.get(self._needs.resource)
        if device is None or variable is None:
            return None
        if rank > 0:
            return 0
        # This process may have opened its devices already, so their list must stay as it is.
        if (listed := os.getenv(variable)) is None:
            return int(device)
        visible = [name.strip() for name in listed.split(",")]
        if device not in visible:
            raise _core.InvalidArgument(
                f"Ray has given the device {device} to rank 0, which runs in this process, but "
                f"{variable} is {listed!r} here"
            )
        return visible.index(device)

    def _variables(self, rank: int) -> dict[str, str]:
        variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        own, variable = self._devices[rank], _VISIBLE_DEVICES.get(self._needs.resource)
        if own and variable:
            # Its own comes first. It sees its neighbours' too, so as to reach them directly.
            node_id = self._seats[rank].node_id
            pairs = zip(self._seats, self._devices, strict=True)
            near = [device for seat, device in pairs if device and seat.node_id == node_id]
            variables[variable] = ",".join(dict.fromkeys([own, *near]))
        return variables

    def _end(self) -> None:
        concurrent.futures.wait(self._runs, _SECONDS_TO_EXIT)
        for actor in self._actors.values():
            ray.kill(actor)


def _has_ended_quietly(run: concurrent.futures.Future[str | None]) -> bool:
    return run.done() and run.exception() is None and run.result() is None
