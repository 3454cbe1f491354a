"""Decides whether a request runs, waits or is turned away."""

import asyncio
import contextlib

from lockstep import AsyncLLM, NotServing

_HEALTH_CHECK_SECONDS = 1


class Gate:
    """Closed by an abort until the resume, and during an update."""

    def __init__(self, engine: AsyncLLM) -> None:
        self._engine = engine
        self._is_paused = self._rejects = self._is_updating = False
        self._failure: str | None = None
        self._changed = asyncio.Event()

    async def admits(self) -> bool:
        """Waits while it is closed. False means that verl should try another replica."""
        while not self._rejects:
            if self._failure is not None:  # No resume may ever come, so nothing waits for one.
                raise NotServing(f"the last update of the weights failed: {self._failure}")
            if not (self._is_paused or self._is_updating):
                return True
            await self._engine.check_health()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HEALTH_CHECK_SECONDS):
                    await self._changed.wait()
        return False

    def pause(self, rejects: bool) -> None:
        self._is_paused, self._rejects = True, rejects
        self._notify()

    def resume(self) -> None:
        self._is_paused = self._rejects = False
        self._notify()

    def begin_update(self) -> None:
        self._is_updating, self._failure = True, None

    def end_update(self, failure: str | None = None) -> None:
        self._is_updating, self._failure = False, failure
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
