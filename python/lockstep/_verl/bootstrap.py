"""Lets some of a trainer's ranks find a Lockstep store, through torch.distributed's.

No collective of torch is used, so the other ranks take no part and its backend doesn't matter.
"""

import ipaddress
import json
import os
import socket
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from lockstep import _core

_POLL_SECONDS = 0.01


@dataclass
class Meeting:
    """Where the store is. Its server is on the first of the ranks."""

    host: str
    port: int
    server: _core.StoreServer | None = None


class _Board:
    """Notes in torch's store. Each is read once and removed, so the same ranks can meet again."""

    def __init__(self, ranks: Sequence[int], timeout: float) -> None:
        assert dist.group.WORLD is not None
        self.store = dist.group.WORLD.get_group_store()
        self._ranks = list(ranks)
        self._timeout = timeout
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives restarts.
        self._prefix = f"lockstep/{restart}/{','.join(map(str, ranks))}"

    def post(self, topic: object, note: object) -> None:
        self.store.set(f"{self._prefix}/{topic}", json.dumps(note))

    def remove(self, topic: object) -> None:
        self.store.delete_key(f"{self._prefix}/{topic}")

    def take(self, topic: object, author: int) -> Any:
        key = f"{self._prefix}/{topic}"
        deadline = time.monotonic() + self._timeout
        while not self.store.check([key]):  # Unlike store.wait(), this lets Ctrl-C through.
            if time.monotonic() > deadline:
                raise _core.CommError(
                    f"rank {author} did not join the ranks {self._ranks} within "
                    f"{self._timeout:g} s; every one of them must make this call"
                )
            time.sleep(_POLL_SECONDS)
        note = self.store.get(key)
        self.remove(topic)
        return json.loads(note)


def _network_identity() -> str:
    """Equal in processes that have one loopback interface. Host names don't tell that."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.readlink('/proc/self/ns/net')}"


def _address_towards(host: str) -> str | None:
    """This host's address on the route to another, unless that is loopback."""
    try:
        family, kind, _, _, peer = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)  # Only looks up the route; nothing is sent.
            address: str = probe.getsockname()[0]
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


def _own_address(store: Store) -> str | None:
    if address := os.environ.get("LOCKSTEP_HOST_IP"):
        return address
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return _address_towards(store.host if isinstance(store, TCPStore) else socket.gethostname())


def _address_for(cards: list[dict[str, str]], store: Store) -> str:
    """An address of this host that the ranks with these cards can reach."""
    remote = [card["address"] for card in cards if card["network"] != _network_identity()]
    if not remote:
        return "127.0.0.1"
    # On the master's own host, the master's name often stands for loopback.
    routes = (_address_towards(address) for address in remote if address)
    if address := _own_address(store) or next(filter(None, routes), None):
        return address
    raise _core.CommError("no address of this host is known to the others; set LOCKSTEP_HOST_IP")


def _serve(board: _Board, others: Sequence[int]) -> Meeting:
    cards = []
    try:
        for rank in others:
            cards.append(board.take(rank, author=rank))
        host = _address_for(cards, board.store)
        server = _core.StoreServer(host, 0)
    except _core.Error as error:
        for card in cards:
            board.post(card["reply_to"], {"error": str(error)})
        raise
    for card in cards:
        board.post(card["reply_to"], {"host": host, "port": server.port})
    return Meeting(host, server.port, server)


def _join(board: _Board, first: int) -> Meeting:
    reply_to = uuid.uuid4().hex
    card = {"network": _network_identity(), "address": _own_address(board.store)}
    board.post(dist.get_rank(), card | {"reply_to": reply_to})
    try:
        reply = board.take(reply_to, author=first)
    finally:
        board.remove(dist.get_rank())
    if "error" in reply:
        raise _core.CommError(f"rank {first}: {reply['error']}")
    return Meeting(reply["host"], reply["port"])


def meet(ranks: Sequence[int], timeout: float) -> Meeting:
    """Called by all of these global ranks."""
    board = _Board(ranks, timeout)
    return _serve(board, ranks[1:]) if dist.get_rank() == ranks[0] else _join(board, ranks[0])
