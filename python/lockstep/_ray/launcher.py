"""Places an engine's ranks on Ray, at the bidding of src/engine/processes/ray_ranks.cpp.

It runs on a thread of a Python caller, or as a process beside the `lockstep` program. The two ends
share a socket, on which each message is a line of JSON:

1. The engine sends the fields of `Needs`.
2. It gets any number of "notice", and then "places", "refusal" or "failure".
3. It sends "assignments", for the workers.
4. It gets a "failure" when a worker or actor dies, which is null once all have ended in peace.
5. It shuts its end down. This end frees the seats, and then does the same.
"""

import contextlib
import json
import logging
import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lockstep import _core

if TYPE_CHECKING:
    from lockstep._ray.placement import Caller


def _join_cluster(**options: Any) -> "Caller":
    """It starts no cluster, which would hide a missing one until the ranks did not fit."""
    try:
        import ray
    except ImportError as missing:
        raise _core.InvalidArgument(f"{missing}; run `pip install 'ray[data]'`") from None
    from lockstep._ray.placement import Caller

    is_client = ray.util.client.ray.is_connected()
    if is_client or (not ray.is_initialized() and "://" in os.getenv("RAY_ADDRESS", "")):
        raise _core.InvalidArgument(
            "rank 0 runs in this process, which must be on a node of the cluster, not a Ray client"
        )
    if not ray.is_initialized():
        try:
            ray.init(address="auto", **options)
        except ConnectionError as error:
            raise _core.InvalidArgument(
                f"no Ray cluster answers; run `ray start` here, or set RAY_ADDRESS ({error})"
            ) from None
    return Caller()


class _Session:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()  # Ray's threads report deaths.

    def run(self, get_caller: Callable[[], "Caller"]) -> None:
        with self._connection, self._connection.makefile("rb") as lines:
            try:
                self._serve(lines, get_caller)
            except _core.InvalidArgument as error:
                self._send(refusal=str(error))
            except _core.Error as error:
                self._send(failure=str(error))
            except Exception as error:
                self._send(failure=f"Ray has failed: {type(error).__name__}: {error}")
            finally:
                # Closing is not enough while a forked child holds the socket too.
                self._connection.shutdown(socket.SHUT_RDWR)

    def _serve(self, lines: Any, get_caller: Callable[[], "Caller"]) -> None:
        if not (line := lines.readline()):
            return  # The engine has refused its options.
        caller = get_caller()
        import ray

        from lockstep._ray.placement import Needs, Placement
        from lockstep._ray.ranks import Ranks

        needs = Needs(**json.loads(line))
        with contextlib.ExitStack() as stack:
            seats = Placement(needs, caller, stack).find(lambda text: self._send(notice=text))
            ranks = Ranks(needs, seats, stack)
            self._send(places=ranks.places())
            for line in lines:
                assignments = list(map(bytes.fromhex, json.loads(line)["assignments"]))
                ranks.start(assignments, lambda cause: self._send(failure=cause))
            if not ray.is_initialized():
                stack.pop_all()  # All is freed, and any call of Ray's would start a new cluster.

    def _send(self, **message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):  # The engine may have gone.
            self._connection.sendall(line, socket.MSG_NOSIGNAL)


def start() -> int:
    """Serves one engine of this process. Returns the descriptor of its end, which it must close."""
    caller = _join_cluster()
    ours, theirs = socket.socketpair()
    ours.settimeout(None)  # Whatever the program's default is.
    run = _Session(ours).run
    threading.Thread(target=run, args=(lambda: caller,), name="lockstep-ray", daemon=True).start()
    return theirs.detach()


def _exit_with_engine() -> None:
    """Ray frees what a driver that exits has held, whatever that was waiting for."""
    hangup = select.poll()
    hangup.register(sys.stdin, select.POLLHUP)
    hangup.poll()
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_engine, daemon=True).start()
    connection = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    _Session(connection).run(lambda: _join_cluster(logging_level=logging.WARNING))


if __name__ == "__main__":
    main()
