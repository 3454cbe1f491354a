"""Takes requests from an event loop to the engine, and their outputs back."""

import asyncio
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable

from lockstep import _core
from lockstep._async.gate import Gate, Ticket, is_granted
from lockstep._async.threads import Threads

# They tokenize, render chats, and fetch images and adapters.
_SUBMITTING_THREADS = 8

MakeRequest = Callable[[contextlib.ExitStack], _core.Request]
"""It may block. What it enters on the stack is left when the request has ended."""


class OpenRequest:
    """A request from its arrival to its end."""

    def __init__(self, name: str, key: int, ticket: Ticket) -> None:
        self.name = name
        self.key = key
        self.ticket = ticket
        self.engine_id: int | None = None
        self.is_aborted = False
        self.ended = asyncio.Event()
        self._changed = asyncio.Event()
        self._unread: _core.RequestOutput | None = None
        self._error: Exception | None = None

    def add(self, piece: _core.RequestOutput) -> None:
        self.engine_id = piece.id
        if self._unread is None:
            self._unread = piece
        else:
            self._unread.append(piece)
        self._changed.set()

    def end(self, error: Exception | None = None) -> None:
        self._error = error
        self.ended.set()
        self._changed.set()

    async def read(self) -> _core.RequestOutput | None:
        """All that has come since the last call, or None if it ended before it was submitted."""
        await self._changed.wait()
        self._changed.clear()
        if self._error is not None:
            raise self._error
        piece, self._unread = self._unread, None
        return piece


class Requests:
    """Those that have not ended, each with a task and no thread. It is for the loop's thread."""

    def __init__(self, engine: _core.Engine, gate: Gate) -> None:
        self._engine = engine
        self._gate = gate
        self._threads = Threads(_SUBMITTING_THREADS)
        self._inbox = _core.Inbox()
        self._keys = itertools.count()
        self._by_key: dict[int, OpenRequest] = {}
        self.by_name: dict[str, OpenRequest] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None  # While any request is open.
        self._adapter_locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def open(self, name: str, adapter: str, make: MakeRequest) -> OpenRequest:
        loop = asyncio.get_running_loop()
        if self._loop not in (None, loop):
            raise _core.InvalidArgument("this engine has requests open on another event loop")
        if name in self.by_name:
            raise _core.InvalidArgument(f"a request with the id {name!r} has not ended yet")
        request = OpenRequest(name, next(self._keys), self._gate.ticket_to_submit())
        if self._loop is None:
            self._loop = loop
            loop.add_reader(self._inbox.fileno(), self._deliver)
        self._by_key[request.key] = self.by_name[name] = request
        task = loop.create_task(self._see_through(request, adapter, make))
        self._tasks.add(task)
        task.add_done_callback(functools.partial(self._clean_up, request))
        return request

    def abort(self, request: OpenRequest) -> None:
        """One that is in the engine ends with its last output, and any other at once."""
        request.is_aborted = True
        if request.engine_id is None:
            self._end(request)
        elif not request.ended.is_set():
            self._engine.abort(request.engine_id)

    def drop(self, request: OpenRequest) -> None:
        """Aborts a request whose outputs nobody will read, and frees its name."""
        self.abort(request)
        self._end(request)

    def has_any_not_held(self) -> bool:
        """Whether any is open but those that wait for the end of a pause."""
        oldest = next(iter(self._by_key.values()), None)  # The gate lets them in in this order.
        return oldest is not None and (is_granted(oldest.ticket) or not self._gate.is_paused)

    def _end(self, request: OpenRequest, error: Exception | None = None) -> None:
        if self._by_key.pop(request.key, None) is None:
            return
        del self.by_name[request.name]
        request.ticket.cancel()
        request.end(error)
        if not self._by_key and self._loop is not None:
            self._loop.remove_reader(self._inbox.fileno())
            self._loop = None

    def _deliver(self) -> None:
        for key, piece in self._inbox.take():
            if (request := self._by_key.get(key)) is None:
                continue
            is_last = piece.is_last
            if piece.engine_failed:
                self._end(request, _core.EngineError(piece.error))
            elif piece.failed:
                self._end(request, _core.Error(f"request {request.name} failed: {piece.error}"))
            else:
                request.add(piece)
                if is_last:
                    self._end(request)

    async def _see_through(self, request: OpenRequest, adapter: str, make: MakeRequest) -> None:
        with contextlib.ExitStack() as held:
            try:
                await self._submit(request, adapter, lambda: make(held))
                self._gate.end_submission(request.ticket)
                await request.ended.wait()
            except Exception as error:
                self._end(request, error)

    def _clean_up(self, request: OpenRequest, task: asyncio.Task[None]) -> None:
        """A loop that is ending may cancel the task at any point, even before its first line."""
        self._tasks.discard(task)
        self.drop(request)
        self._gate.end_submission(request.ticket)

    async def _submit(
        self, request: OpenRequest, adapter: str, make: Callable[[], _core.Request]
    ) -> None:
        def submit() -> None:
            if request.is_aborted:
                return
            request.engine_id = self._inbox.submit(self._engine, make(), request.key)
            if request.is_aborted:  # abort() may not have seen the id.
                self._engine.abort(request.engine_id)

        await request.ticket
        # A request that replaces an adapter waits for its users. Those behind it take no thread.
        lock = self._adapter_locks.setdefault(adapter, asyncio.Lock()) if adapter else None
        async with lock or contextlib.nullcontext():
            await self._threads.run(submit)
