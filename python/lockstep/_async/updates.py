"""A streamed weight update for an event loop."""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Self

from lockstep import _core
from lockstep._async.gate import Gate
from lockstep._async.threads import Threads
from lockstep._convert.arrays import Array, NamedTensors, on_this_stream
from lockstep.weights import WeightUpdate


class AsyncWeightUpdate:
    """One transaction, which any task may feed. Dropping it abandons it."""

    def __init__(self, update: WeightUpdate, gate: Gate, thread: Threads) -> None:
        self.version: int | None = None
        """The new version, once it has been committed."""
        self._update = update
        self._gate = gate
        self._thread = thread
        self._open_on: asyncio.AbstractEventLoop | None = None
        self._has_begun = False

    @property
    def is_open(self) -> bool:
        return self._open_on is not None

    async def __aenter__(self) -> Self:
        if self._has_begun:
            raise _core.InvalidArgument("this weight update has been begun already")
        self._has_begun = True
        await self._gate.begin_turn()
        self._open_on = asyncio.get_running_loop()
        await self._call(self._update.__enter__)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            await self._abandon(error)
        elif self.version is None:
            await self.commit()

    async def put(self, name: str, tensor: Array) -> None:
        """Checks the tensor and writes it. It may be changed as soon as this returns or raises."""
        await self.put_all([(name, tensor)])

    async def put_all(self, named_tensors: NamedTensors) -> None:
        """Like put() for several tensors, which are all checked first. An error ends the update."""
        await self._call(on_this_stream(lambda: self._update.put_all(named_tensors)))

    async def commit(self) -> int:
        """Returns the new version."""
        await self._call(lambda: self._update.__exit__(None, None, None))
        self._close()
        self.version = self._update.version
        assert self.version is not None
        return self.version

    async def abandon(self, cause: str = "it was abandoned") -> None:
        """Does nothing if the update is over."""
        await self._abandon(_core.Error(cause))

    def __del__(self) -> None:
        if self._open_on is None:
            return
        del self._update  # Which abandons it.
        if self._open_on.is_closed():
            self._gate.end_turn()
        else:
            self._open_on.call_soon_threadsafe(self._gate.end_turn)

    async def _call(self, work: Callable[[], object]) -> None:
        if not self.is_open:
            state = "is over" if self._has_begun else "has not begun; use it in `async with`"
            raise _core.InvalidArgument(f"this weight update {state}")
        self._gate.share_turn()
        try:
            await self._thread.run(work)
        except BaseException as error:
            await self._abandon(error)
            raise

    async def _abandon(self, error: BaseException) -> None:
        def abandon() -> None:
            if self._update.has_begun:
                self._update.__exit__(type(error), error, None)

        try:
            if self.is_open:
                await self._thread.run(abandon)
        finally:
            self._close()

    def _close(self) -> None:
        if self.is_open:
            self._open_on = None
            self._gate.end_turn()
