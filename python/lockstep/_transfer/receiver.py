"""Stands for one rank of a server in a trainer's process group.

src/server/broadcast/receiver.cpp starts this program, with a socket as its standard input. One byte
brings the shared memory in which a server's first receiver leaves the values. Lines of JSON follow:
the first says which group to join, and each other one lists broadcasts. Each line gets an empty
line as its reply, or else the cause of a failure, which ends the program.
"""

import json
import mmap
import os
import select
import socket
import threading
from datetime import timedelta
from typing import Any


class _Member:
    def __init__(self, spec: dict[str, Any], memory: int) -> None:
        # Imported only now, so that the server hears if torch is missing.
        import torch
        from torch._C._distributed_c10d import TCPStore

        self._spec = spec
        self._timeout = timedelta(seconds=spec["timeout"])
        self._memory = mmap.mmap(memory, 0) if spec["index"] == 0 else None
        self._store = TCPStore(spec["host"], spec["port"], spec["size"], False, self._timeout)
        self._backend = self._negotiate() if spec["backend"] == "torch" else spec["backend"]
        self._device = torch.device("cpu")
        if self._backend == "nccl":
            if spec["index"] >= (gpus := torch.cuda.device_count()):
                raise RuntimeError(f"NCCL needs a GPU for each rank, and torch sees {gpus} here")
            self._device = torch.device("cuda", spec["index"])
            torch.cuda.set_device(self._device)

    def _negotiate(self) -> str:
        import torch

        from lockstep._transfer import groups

        if (theirs := self._store.get("torch/0").decode()) != torch.__version__:
            raise RuntimeError(
                f"the trainer has torch {theirs}, and the server {torch.__version__}"
            )
        has_gpu = self._spec["is_on_gpu"] and torch.cuda.is_available()
        groups.offer(self._store, 1, torch.device("cuda:0" if has_gpu else "cpu"))
        return groups.agreed_backend(self._store)

    def join(self) -> None:
        from lockstep._transfer import groups

        spec = self._spec
        if spec["backend"] == "torch":
            self._group = groups.join_pair(self._store, self._backend, 1, self._timeout)
        else:
            self._group = groups.join_as_sglang(
                self._store, spec["name"], self._backend, spec["rank"], spec["size"], self._timeout
            )

    def receive(self, dtype: str, count: int, offset: int) -> None:
        import torch

        from lockstep._transfer import groups

        # Gloo knows no float8, and a broadcast only moves bytes.
        kind = torch.uint8 if dtype.startswith("float8") else getattr(torch, dtype)
        shared = None
        if self._memory is not None:
            shared = torch.frombuffer(self._memory, dtype=kind, count=count, offset=offset)
        if shared is not None and self._backend == "gloo":
            groups.broadcast(self._group, shared, self._timeout).wait()
            return
        values = torch.empty(count, dtype=kind, device=self._device)
        groups.broadcast(self._group, values, self._timeout).wait()
        if shared is not None:
            shared.copy_(values)

    def settle(self) -> None:
        """Waits for the GPU, and leaves its memory to the engine."""
        import torch

        if self._backend == "nccl":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def _end_with(server: socket.socket) -> None:
    """A collective cannot be interrupted, so the whole process ends."""
    poller = select.poll()
    poller.register(server, select.POLLRDHUP)
    poller.poll()
    os._exit(1)


def _serve(server: socket.socket) -> None:
    _, (memory,), _, _ = socket.recv_fds(server, 1, 1)
    lines = server.makefile(encoding="utf-8")
    member = _Member(json.loads(lines.readline()), memory)
    # Before the group is whole, or two servers that join two groups could wait for each other.
    server.sendall(b"\n")
    member.join()
    for line in lines:
        for broadcast in json.loads(line):
            member.receive(**broadcast)
        member.settle()
        server.sendall(b"\n")


def main() -> None:
    server = socket.socket(fileno=0)
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()
    try:
        _serve(server)
    except Exception as error:
        server.sendall(f"{type(error).__name__}: {error}".splitlines()[0].encode() + b"\n")
    os._exit(1)  # The group's destructors may wait for its peers.


if __name__ == "__main__":
    main()
