"""Runs a call on the first process of a job, and gives every process its result or its error."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from lockstep import _core

T = TypeVar("T")


class Outcomes(abc.ABC):
    """All ranks of the world construct it. A subclass says in what form an outcome travels."""

    def __init__(self, world: _core.World, name: str, slots: int) -> None:
        """Rank 0 may run ahead of the others by `slots` calls."""
        self._world = world
        self._queue = _core.MessageQueue(world, 0, range(1, world.size), name, slots)

    def from_first(self, work: Callable[[], T]) -> T:
        """Rank 0 runs `work`. The others wait without a deadline, for as long as rank 0 lives."""
        if self._world.size == 1:
            return work()
        result: T = self._run(work) if self._world.rank == 0 else self._decode(self._read())
        return result

    def _run(self, work: Callable[[], T]) -> T:
        try:
            result = work()
            message = self._encode(result, None)
        except BaseException as error:
            with contextlib.suppress(_core.CommError):  # The job has failed, and all ranks know.
                self._queue.write(self._encode(None, error))
            raise
        self._queue.write(message)
        return result

    def _read(self) -> bytes | None:
        try:
            return self._queue.read()
        except BaseException as error:
            # The outcome is still to come, and a later call must never take it for its own.
            rank = self._world.describe(self._world.rank)
            self._world.fail(f"{rank}: {type(error).__name__}: {error}")
            raise

    @abc.abstractmethod
    def _encode(self, result: object, error: BaseException | None) -> bytes: ...

    @abc.abstractmethod
    def _decode(self, message: bytes | None) -> Any:
        """Returns the result or raises the error. There is no message if rank 0 has left."""
