"""The server's side of an update, whose buckets come in separate calls and are one transaction."""

import asyncio
import contextlib
import itertools
import os
import select
import time
from collections.abc import AsyncIterator
from typing import Protocol

import torch

from lockstep import AsyncLLM, InvalidArgument
from lockstep._engine.hosts import cause_of
from lockstep.integrations.verl.buckets import Bucket, Unpacker
from lockstep.integrations.verl.gate import Gate

ADAPTER = "policy"
_POLL_SECONDS = 0.2


class _Transaction(Protocol):
    async def put_all(self, named_tensors: list[tuple[str, torch.Tensor]], /) -> None: ...
    async def commit(self) -> int: ...
    async def abandon(self, cause: str, /) -> None: ...


class _AdapterUpdate:
    """The engine takes an adapter whole, and its matrices may come in different buckets."""

    def __init__(self, engine: AsyncLLM, config: str) -> None:
        self._engine, self._config = engine, config
        self._tensors: list[tuple[str, torch.Tensor]] = []

    async def put_all(self, named_tensors: list[tuple[str, torch.Tensor]]) -> None:
        self._tensors += [(name, tensor.to("cpu", copy=True)) for name, tensor in named_tensors]

    async def commit(self) -> int:
        return await self._engine.update_adapter(ADAPTER, self._tensors, self._config)

    async def abandon(self, cause: str) -> None:
        self._tensors.clear()


async def discard_weights(engine: AsyncLLM) -> None:
    """The engine then refuses to serve until every tensor has come."""
    await engine.sleep(level=2, tags=["weights"])


class Updates:
    """Takes one update at a time. A ticket names it, so that no other sender can add to it."""

    def __init__(self, engine: AsyncLLM, gate: Gate, timeout: float) -> None:
        self.step: int | None = None
        """verl's number for the weights that are being served."""
        self._engine, self._gate, self._timeout = engine, gate, timeout
        self._turn = asyncio.Lock()
        self._tickets = itertools.count()
        self._ticket: int | None = None
        self._transaction: _Transaction | None = None
        self._unpacker = Unpacker()
        self._last_failure = "there was none"
        self._heard_at = 0.0
        self._watchers: set[asyncio.Task[None]] = set()

    async def begin(self, sender: int, adapter_config: str | None) -> int:
        """`sender` is the id of a process on this host."""
        async with self._turn:
            if self._ticket is not None:
                await self._end("another update has begun")
            process = os.pidfd_open(sender)
            self._ticket = ticket = next(self._tickets)
            self._gate.begin_update()
            watcher = asyncio.create_task(self._watch(ticket, process))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)
            async with self._ending_on_error():
                self._transaction = await self._open(adapter_config)
            return ticket

    async def put(self, ticket: int, bucket: Bucket) -> None:
        """The engine has its own copy when this returns."""
        async with self._turn:
            transaction = self._transaction_of(ticket)
            async with self._ending_on_error():
                await transaction.put_all(self._unpacker.tensors(bucket))

    async def commit(self, ticket: int, step: int | None) -> None:
        async with self._turn:
            transaction = self._transaction_of(ticket)
            async with self._ending_on_error():
                await transaction.commit()
            self.step = self.step if step is None else step
            await self._end(None)

    async def abandon(self, ticket: int, cause: str) -> None:
        async with self._turn:
            if ticket == self._ticket:
                await self._end(cause)

    async def _open(self, adapter_config: str | None) -> _Transaction:
        if adapter_config is not None:
            return _AdapterUpdate(self._engine, adapter_config)
        # verl sends the whole model, so a tensor that it skips must not go on with its old value.
        await discard_weights(self._engine)
        return await self._engine.begin_weight_update()

    def _transaction_of(self, ticket: int) -> _Transaction:
        if ticket != self._ticket or self._transaction is None:
            raise InvalidArgument(f"the update is over: {self._last_failure}")
        return self._transaction

    @contextlib.asynccontextmanager
    async def _ending_on_error(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            await self._end(cause_of(error))
            raise
        self._heard_at = time.monotonic()

    async def _end(self, failure: str | None) -> None:
        transaction, self._transaction, self._ticket = self._transaction, None, None
        self._unpacker.close()
        self._gate.end_update(failure)
        if failure is not None:
            self._last_failure = failure
            if transaction is not None:
                await transaction.abandon(failure)

    async def _watch(self, ticket: int, process: int) -> None:
        """Requests wait for the update, so it must not outlive its sender."""
        timeout = self._timeout
        with open(process, "rb", buffering=0) as pidfd, select.epoll() as ended:
            ended.register(pidfd, select.EPOLLIN)
            while ticket == self._ticket:
                await asyncio.sleep(_POLL_SECONDS)
                if ended.poll(0):
                    await self.abandon(ticket, "the trainer's process has ended")
                elif not self._turn.locked() and time.monotonic() > self._heard_at + timeout:
                    await self.abandon(ticket, f"the trainer has sent nothing for {timeout:g} s")
