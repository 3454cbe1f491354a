"""Keeps a trainer's ranks in step: what goes wrong on one of them is raised on all."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from lockstep import _core
from lockstep._verl import bootstrap

T = TypeVar("T")

# Peers raise the nearest of these, so that one `except` clause takes every rank the same way.
_ERROR_TYPES: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(_core.InvalidArgument, _core.ModelError, _core.CommError, _core.NotServing),
        *(_core.EngineError, _core.Error, ValueError, TypeError, KeyError, IndexError),
        *(AttributeError, AssertionError, ZeroDivisionError, MemoryError, OSError),
    )
}


def describe_error(error: BaseException) -> list[str]:
    """The type for peers to raise, and the text."""
    names = [kind.__name__ for kind in type(error).__mro__]
    nearest = next((name for name in names if name in _ERROR_TYPES), "Error")
    return [nearest, str(error) if nearest == names[0] else f"{names[0]}: {error}"]


def rebuild_error(rank: int, description: Sequence[str]) -> Exception:
    kind, text = description
    return _ERROR_TYPES[kind](f"rank {rank}: {text}")


@dataclass
class Attempt:
    """How far a rank has come with a call, before it does anything that involves its peers."""

    call: str
    step: str = ""
    note: Any = None  # For the peers, as JSON.
    error: BaseException | None = None


class Answer(NamedTuple):
    """A peer's Attempt."""

    rank: int
    call: str
    step: str
    note: Any
    error: list[str] | None


def require_agreement(own: Attempt, answers: Sequence[Answer]) -> None:
    """Raises on every rank or on none."""
    if own.error is not None:
        raise own.error
    for answer in answers:
        if answer.error is not None:
            raise rebuild_error(answer.rank, answer.error)
    first = answers[0]
    for other in answers[1:]:
        if (other.call, other.step) != (first.call, first.step):
            raise _core.InvalidArgument(
                f"the ranks make different calls: rank {first.rank} is in {first.call}{first.step} "
                f"and rank {other.rank} in {other.call}{other.step}"
            )


class Peers:
    """Some global ranks, this one among them, that watch each other. All of them construct it."""

    def __init__(
        self,
        ranks: Sequence[int],
        timeout: float,
        occasion: int = 0,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """The last two are as in bootstrap.meet()."""
        self.ranks = list(ranks)
        self.index = self.ranks.index(dist.get_rank())
        self.meeting = bootstrap.meet(ranks, timeout, occasion, check)
        options = _core.WorldOptions()
        options.host, options.port = self.meeting.host, self.meeting.port
        options.rank, options.size = self.index, len(ranks)
        options.timeout = timeout
        options.prefix, options.secret = "trainer", self.meeting.secret
        self._world = _core.World(options)
        members = list(range(len(ranks)))
        name = f"trainer ranks {self.ranks}"
        self.group = _core.Group(self._world, members, name, _core.GroupOptions())
        self._results = _core.MessageQueue(self._world, 0, members[1:], name, slots=2)

    def roll_call(self, own: Attempt) -> list[Answer]:
        error = None if own.error is None else describe_error(own.error)
        answer = Answer(self.ranks[self.index], own.call, own.step, own.note, error)
        answers = self.group.all_gather_bytes(json.dumps(answer).encode())
        return [Answer(*json.loads(answer)) for answer in answers]

    def agree(self, call: str, prepare: Callable[[], Any] = lambda: None) -> list[Any]:
        """Returns what `prepare` gave on each rank, if all are in this call and none has failed."""
        own = Attempt(call)
        try:
            own.note = prepare()
        except BaseException as error:
            own.error = error
        answers = self.roll_call(own)
        require_agreement(own, answers)
        return [answer.note for answer in answers]

    def from_first(self, work: Callable[[], T], restore: Callable[[Any], T]) -> T:
        """Runs `work` on the first rank, for however long. `restore` gets its result from JSON."""
        if len(self.ranks) == 1:
            return work()
        if self.index != 0:
            return restore(self._receive())
        try:
            result = work()
            message = json.dumps({"result": result})
        except BaseException as error:
            self._send_error(error)
            raise
        self._results.write(message.encode())
        return result

    def _send_error(self, error: BaseException) -> None:
        if self._world.failure() is None:
            self._results.write(json.dumps({"error": describe_error(error)}).encode())

    def _receive(self) -> Any:
        try:
            data = self._results.read()
        except BaseException as error:
            # The message that is still to come must never be taken for a later call's.
            self.fail(error)
            raise
        if data is None:
            raise _core.CommError(f"rank {self.ranks[0]} has shut down")
        message = json.loads(data)
        if "error" in message:
            raise rebuild_error(self.ranks[0], message["error"])
        return message["result"]

    def fail(self, error: BaseException) -> None:
        """Gives every rank a CommError in its present and later calls, without waiting for any."""
        self._world.fail(f"rank {self.ranks[self.index]}: {type(error).__name__}: {error}")

    def close(self) -> None:
        self._world.close()
        if self.meeting.server is not None:
            self.meeting.server.close()
