"""Gives requests and control calls to an engine in the order of their arrival."""

import asyncio
import itertools
import weakref
from collections import deque
from typing import Any, NamedTuple

from lockstep import _core

_HEALTH_CHECK_SECONDS = 0.1

Ticket = asyncio.Future[None]
"""It is done once its holder may go ahead. One that is not done yet may be cancelled."""


class _Waiter(NamedTuple):
    arrival: int
    ticket: Ticket


def _first(queue: deque[_Waiter]) -> _Waiter | None:
    while queue and queue[0].ticket.done():
        queue.popleft()
    return queue[0] if queue else None


def is_granted(ticket: Ticket) -> bool:
    return ticket.done() and not ticket.cancelled() and ticket.exception() is None


class Gate:
    """Many requests may be submitted at once, but a control call has its turn alone.

    So a control call finds all earlier requests in the engine, and no later one. During a pause,
    requests wait and control calls pass them. It is for the event loop's thread.
    """

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._arrivals = itertools.count()
        self._requests: deque[_Waiter] = deque()
        self._controls: deque[_Waiter] = deque()
        self._submitting: set[Ticket] = set()
        self._is_in_turn = False
        self._turn_holders: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._watched_on: asyncio.AbstractEventLoop | None = None
        self.is_paused = False

    def ticket_to_submit(self) -> Ticket:
        """Give it to end_submission(), whatever becomes of it."""
        return self._join(self._requests)

    def end_submission(self, ticket: Ticket) -> None:
        """It may be repeated."""
        ticket.cancel()
        self._submitting.discard(ticket)
        self._admit()

    async def begin_turn(self) -> None:
        ticket = self._join(self._controls)
        try:
            await ticket
        except asyncio.CancelledError:
            self.end_turn() if is_granted(ticket) else self._admit()
            raise

    def share_turn(self) -> None:
        """This task may be the one that has to end the turn, so it must not wait for that."""
        if task := asyncio.current_task():
            self._turn_holders.add(task)

    def end_turn(self) -> None:
        self._is_in_turn = False
        self._turn_holders.clear()
        self.is_paused = self._engine.is_paused()
        self._admit()

    def _join(self, queue: deque[_Waiter]) -> Ticket:
        self._engine.check_health()
        if asyncio.current_task() in self._turn_holders:
            raise _core.InvalidArgument(
                "this task has a weight update open, and would wait for itself; "
                "commit or abandon it first"
            )
        loop = asyncio.get_running_loop()
        ticket: Ticket = loop.create_future()
        queue.append(_Waiter(next(self._arrivals), ticket))
        self._admit()
        if not ticket.done() and self._watched_on is not loop:
            self._watched_on = loop
            loop.call_soon(self._watch, loop)
        return ticket

    def _admit(self) -> None:
        while not self._is_in_turn:
            request = None if self.is_paused else _first(self._requests)
            control = _first(self._controls)
            if request and not (control and control.arrival < request.arrival):
                self._submitting.add(request.ticket)
                request.ticket.set_result(None)
            elif control and not self._submitting:
                self._is_in_turn = True
                control.ticket.set_result(None)
            else:
                return

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Those who wait here have nothing in the engine, which therefore cannot tell them."""
        try:
            self._engine.check_health()
        except _core.EngineError as error:
            for waiter in (*self._requests, *self._controls):
                if not waiter.ticket.done():
                    waiter.ticket.set_exception(_core.EngineError(*error.args))
        if _first(self._requests) or _first(self._controls):
            loop.call_later(_HEALTH_CHECK_SECONDS, self._watch, loop)
        else:
            self._watched_on = None
