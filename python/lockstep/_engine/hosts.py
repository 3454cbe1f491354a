"""Where an LLM's engine runs: in this process, or across the processes of a launcher."""

import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from lockstep import _core
from lockstep._engine.launch import spread_over_launched_processes
from lockstep._engine.outcomes import Outcomes

T = TypeVar("T")

_FOLLOWER_GRACE_SECONDS = 5


class Host(Protocol):
    def call(self, action: Callable[[_core.Engine], T]) -> T:
        """Runs `action` in the process that holds the engine, and returns its result."""

    def checking(self) -> contextlib.AbstractContextManager[None]:
        """Encloses the checks of a control call's arguments.

        Other replicas may be waiting in that call already. If a check fails, they fail too.
        """

    def shutdown(self) -> None: ...


def start_host(options: _core.EngineOptions) -> Host:
    spread_over_launched_processes(options)
    return _LaunchedHost(options) if options.external_launcher else _LocalHost(options)


def cause_of(error: BaseException) -> str:
    """The error as text for other ranks, which must be valid Unicode."""
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()


class _LocalHost:
    """This process holds the engine, which may be one replica of a larger job."""

    def __init__(self, options: _core.EngineOptions) -> None:
        self._engine = _core.Engine(options)
        self._has_peers = options.rendezvous is not None

    def call(self, action: Callable[[_core.Engine], T]) -> T:
        return action(self._engine)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._has_peers:
                # An abandoned update meets the other replicas' call, whichever it is, and ends it.
                with contextlib.suppress(_core.Error):
                    update = self._engine.begin_update(_core.running_requests("keep"))
                    update.abandon(cause_of(error))
            raise

    def shutdown(self) -> None:
        self._engine.shutdown()


class _PickledOutcomes(Outcomes):
    def _encode(self, result: object, error: BaseException | None) -> bytes:
        if error is not None and not isinstance(error, _core.Error):
            # A user's own exception class might not survive pickling.
            error = _core.Error(f"on the first process, {type(error).__name__}: {error}")
        return pickle.dumps((result, error))

    def _decode(self, message: bytes | None) -> Any:
        if message is None:
            raise _core.EngineError("the first process has left the job")
        result, error = pickle.loads(message)
        if error is not None:
            raise error
        return result


def _follow(options: _core.EngineOptions, world: _core.World) -> None:
    try:
        _core.follow_engine(options)
    except _core.EngineError:
        pass  # The first process has this error too, and shares it as its call's outcome.
    except _core.Error as error:
        world.fail(f"{world.describe(world.rank)}: {error}")


class _LaunchedHost:
    """All launched processes make the same calls, and the first holds the engine and runs them.

    Each of the others runs its rank of the model on a background thread.
    """

    def __init__(self, options: _core.EngineOptions) -> None:
        where = _core.read_launch_environment().world
        where.prefix += "/outcomes"
        where.timeout = options.timeout
        self._world = _core.World(where)
        self._outcomes = _PickledOutcomes(self._world, "outcomes", slots=6)
        self._is_first = where.rank == 0
        self._is_shut_down = False
        if not self._is_first:
            rank = threading.Thread(target=_follow, args=(options, self._world), daemon=True)
            rank.start()
            # The job would count it as a failure if this process left before the first one.
            self._await_rank = weakref.finalize(self, rank.join, _FOLLOWER_GRACE_SECONDS)
        self._outcomes.from_first(lambda: self._start(options))

    def _start(self, options: _core.EngineOptions) -> None:
        self._engine = _core.Engine(options)

    def call(self, action: Callable[[_core.Engine], T]) -> T:
        if self._is_shut_down:
            raise _core.EngineError("the engine has been shut down")
        return self._outcomes.from_first(lambda: action(self._engine))

    def checking(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # One process drives all replicas, so none is waiting.

    def shutdown(self) -> None:
        if self._is_shut_down:
            return
        self._is_shut_down = True
        if self._is_first:
            self._engine.shutdown()
        else:
            self._await_rank()
        self._world.close()
