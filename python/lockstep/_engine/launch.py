"""Where an LLM's engine runs: alone, as one replica of a job, or across launched processes."""

import contextlib
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from lockstep import _core

T = TypeVar("T")

_FOLLOWER_GRACE_SECONDS = 5


def required_variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise _core.InvalidArgument(f"{name} is not set; every rank needs it")
    return value


def number_variable(name: str, least: int, most: int) -> int:
    text = required_variable(name)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise _core.InvalidArgument(f"{name} is {text!r}, and not a number from {least} to {most}")
    return int(text)


def data_parallel_options(data_parallel_size: object) -> dict[str, Any]:
    """The options that the VLLM_DP_* variables ask for, if any."""
    if not os.environ.get("VLLM_DP_SIZE") and os.environ.get("VLLM_DP_RANK", "0") in ("", "0"):
        return {}
    size = number_variable("VLLM_DP_SIZE", 1, 2**16)
    if size == 1:
        return {}
    # As in vLLM, 1 leaves it to the variables.
    if data_parallel_size not in (None, 1, size):
        raise _core.InvalidArgument(
            f"data_parallel_size is {data_parallel_size}, but VLLM_DP_SIZE is {size}"
        )
    rendezvous = _core.Rendezvous(
        host=os.environ.get("VLLM_DP_MASTER_IP") or "127.0.0.1",
        port=number_variable("VLLM_DP_MASTER_PORT", 1, 65535),
        process=number_variable("VLLM_DP_RANK", 0, size - 1),
        processes=size,
        prefix="replicas",
    )
    return {"data_parallel_size": size, "rendezvous": rendezvous}


class Host:
    """This process holds the engine."""

    def __init__(self, options: _core.EngineOptions) -> None:
        self._engine = _core.Engine(options)
        self._has_peers = options.rendezvous is not None

    def call(self, action: Callable[[_core.Engine], T]) -> T:
        return action(self._engine)

    def refuse_call(self, cause: str) -> None:
        """Stands in for a control call, which then fails on all the replicas that it spans."""
        if self._has_peers:
            self._engine.begin_update(_core.RunningRequests.KEEP).abandon(cause)

    def shutdown(self) -> None:
        self._engine.shutdown()


def _pickled(error: BaseException) -> bytes:
    """A user's own exception might not survive the trip."""
    if not isinstance(error, _core.Error):
        error = _core.Error(f"on the first process, {type(error).__name__}: {error}")
    return pickle.dumps((None, error))


def _follow(options: _core.EngineOptions, world: _core.World) -> None:
    try:
        _core.follow_engine(options)
    except _core.EngineError:
        pass  # The first process knows, and tells us.
    except _core.Error as error:
        world.fail(f"{world.describe(world.rank)}: {error}")


class LaunchedHost:
    """All launched processes make the same calls. The first runs them, and shares outcomes."""

    def __init__(self, options: _core.EngineOptions) -> None:
        where = _core.read_launch_environment().world
        where.prefix += "/outcomes"
        where.timeout = options.timeout
        self._world = _core.World(where)
        self._outcomes = _core.MessageQueue(self._world, 0, range(1, where.size), "outcomes")
        self._is_first = where.rank == 0
        self._is_shut_down = False
        if not self._is_first:
            rank = threading.Thread(target=_follow, args=(options, self._world), daemon=True)
            rank.start()
            # To leave before the first process would count as a failure.
            self._await_rank = weakref.finalize(self, rank.join, _FOLLOWER_GRACE_SECONDS)
        self._share(lambda: self._start(options))

    def _start(self, options: _core.EngineOptions) -> None:
        self._engine = _core.Engine(options)

    def call(self, action: Callable[[_core.Engine], T]) -> T:
        if self._is_shut_down:
            raise _core.EngineError("the engine has been shut down")
        return self._share(lambda: action(self._engine))

    def shutdown(self) -> None:
        if self._is_shut_down:
            return
        self._is_shut_down = True
        if self._is_first:
            self._engine.shutdown()
        else:
            self._await_rank()
        self._world.close()

    def refuse_call(self, cause: str) -> None:
        """One process drives all replicas, so nobody is waiting."""

    def _share(self, action: Callable[[], T]) -> T:
        return self._run(action) if self._is_first else self._await_outcome()

    def _run(self, action: Callable[[], T]) -> T:
        try:
            result = action()
        except BaseException as error:
            with contextlib.suppress(_core.CommError):
                self._outcomes.write(_pickled(error))
            raise
        self._outcomes.write(pickle.dumps((result, None)))
        return result

    def _await_outcome(self) -> Any:
        if (outcome := self._outcomes.read()) is None:
            raise _core.EngineError("the first process has left the job")
        result, error = pickle.loads(outcome)
        if error is not None:
            raise error
        return result
