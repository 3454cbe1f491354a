"""Runs what would block an event loop on other threads."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from lockstep import _core

T = TypeVar("T")


class Threads:
    """Starts work in the order of its arrival, on at most `most` threads that end when it runs out.

    They are daemons. The exit joins a ThreadPoolExecutor's threads before it ends the engine, so
    one that waited for the engine there would wait for ever.
    """

    def __init__(self, most: int) -> None:
        self._spare = most
        self._lock = threading.Lock()
        self._queue: deque[tuple[Callable[[], Any], concurrent.futures.Future[Any]]] = deque()

    def start(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        with self._lock:
            self._queue.append((functools.partial(contextvars.copy_context().run, work), future))
            if needs_thread := self._spare > 0:
                self._spare -= 1
        if needs_thread:
            threading.Thread(target=self._serve, name="lockstep", daemon=True).start()
        return asyncio.wrap_future(future)

    async def run(self, work: Callable[[], T]) -> T:
        """Cancelling this ends the work's waits, as Ctrl-C would.

        It raises only once the work has ended, so the caller's tensors are then its own again.
        """
        cancellation = _core.Cancellation()
        outcome: asyncio.Future[T] = self.start(lambda: cancellation.run(work))
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            cancellation.cancel()
            while not outcome.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([outcome])
            outcome.exception()  # Or asyncio would log it.
            raise

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._spare += 1
                    return
                work, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
