"""Keeps a trainer's ranks in step: what goes wrong on one of them is raised on all."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from lockstep import _core
from lockstep._engine.outcomes import Outcomes
from lockstep._verl import bootstrap

# The other ranks raise the error's nearest base class among these, so that an `except` clause
# catches it on every rank alike.
_ERROR_TYPES: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        *(_core.InvalidArgument, _core.ModelError, _core.CommError, _core.NotServing),
        *(_core.EngineError, _core.Error, ValueError, TypeError, KeyError, IndexError),
        *(AttributeError, AssertionError, ZeroDivisionError, MemoryError, OSError),
    )
}


def describe_error(error: BaseException) -> list[str]:
    """The name of the type that the other ranks are to raise, and the text."""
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
    """Raises if a rank has failed or is in another call. All ranks come to the same verdict."""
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


class _JsonOutcomes(Outcomes):
    """Outcomes travel as JSON, so that no rank can make another run code."""

    def __init__(self, world: _core.World, name: str, first_rank: int) -> None:
        super().__init__(world, name, slots=2)
        self._first_rank = first_rank

    def _encode(self, result: object, error: BaseException | None) -> bytes:
        return json.dumps([result, None if error is None else describe_error(error)]).encode()

    def _decode(self, message: bytes | None) -> Any:
        if message is None:
            raise _core.CommError(f"rank {self._first_rank} has shut down")
        result, error = json.loads(message)
        if error is not None:
            raise rebuild_error(self._first_rank, error)
        return result


class Peers:
    """Some of a trainer's ranks, with this one, that watch each other. All of them construct it."""

    def __init__(
        self,
        ranks: Sequence[int],
        timeout: float,
        occasion: int = 0,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`ranks` are global ranks. `occasion` and `check` are as in bootstrap.meet()."""
        self.ranks = list(ranks)
        self.index = self.ranks.index(dist.get_rank())
        self.meeting = bootstrap.meet(ranks, timeout, occasion, check)
        options = _core.WorldOptions()
        options.host, options.port = self.meeting.host, self.meeting.port
        options.rank, options.size = self.index, len(ranks)
        options.timeout = timeout
        options.prefix, options.secret = "trainer", self.meeting.secret
        self._world = _core.World(options)
        name = f"trainer ranks {self.ranks}"
        self.group = _core.Group(self._world, range(len(ranks)), name, _core.GroupOptions())
        self.outcomes = _JsonOutcomes(self._world, name, self.ranks[0])

    def roll_call(self, own: Attempt) -> list[Answer]:
        """Tells every rank of this one's attempt, and returns those of all."""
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

    def fail(self, error: BaseException) -> None:
        """Gives every rank a CommError in its present and later calls, without waiting for any."""
        self._world.fail(f"rank {self.ranks[self.index]}: {type(error).__name__}: {error}")

    def close(self) -> None:
        self._world.close()
        if self.meeting.server is not None:
            self.meeting.server.close()
