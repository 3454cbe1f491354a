"""Starts a Lockstep store for some of a trainer's ranks, and tells them where it is.

They talk through torch.distributed's store. The first rank posts an invitation there, and each of
the others answers with a card that gives its network address. The first rank then starts the store
at an address that all can reach, and replies to each card. No collective of torch is used, so the
trainer's other ranks take no part, and its backend does not matter.
"""

import ipaddress
import json
import os
import secrets
import socket
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from lockstep import _core

_POLL_SECONDS = 0.01
_CENSUS_SECONDS = 3


@dataclass
class Meeting:
    """Where the store is. Its server is on the first of the ranks."""

    host: str
    port: int
    secret: str = field(repr=False)  # Empty stands for LOCKSTEP_JOB_SECRET.
    server: _core.StoreServer | None = None


class _Board:
    """Notes in torch's store. It may still hold those of processes that torchrun has replaced."""

    def __init__(self, name: str, check: Callable[[], None] = lambda: None) -> None:
        assert dist.group.WORLD is not None
        self.store = dist.group.WORLD.get_group_store()
        self._prefix = f"lockstep/{name}"
        self._check = check

    def post(self, topic: object, note: object) -> None:
        self.store.set(f"{self._prefix}/{topic}", json.dumps(note))

    def read(self, topic: object) -> Any:
        """Returns None if there is no such note, where get() would wait and ignore Ctrl-C."""
        self._check()
        return json.loads(self.store.compare_set(f"{self._prefix}/{topic}", "null", "null"))

    def remove(self, topic: object) -> None:
        self.store.delete_key(f"{self._prefix}/{topic}")


def _polls(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        yield


def _network_identity() -> str:
    """Equal in processes that share a loopback interface, which equal host names do not prove."""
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


def _absence(rank: int, ranks: Sequence[int], timeout: float) -> _core.CommError:
    return _core.CommError(
        f"rank {rank} did not join the ranks {list(ranks)} within {timeout:g} s; "
        "every one of them must make this call"
    )


def _collect_cards(board: _Board, ranks: Sequence[int], timeout: float) -> Iterator[dict[str, str]]:
    """Posts a new invitation and yields the cards that answer it, never an earlier attempt's."""
    invitation = uuid.uuid4().hex
    board.post("invitation", invitation)
    try:
        for rank in ranks[1:]:
            topic = f"{invitation}/{rank}"
            card = next(filter(None, (board.read(topic) for _ in _polls(timeout))), None)
            if card is None:
                raise _absence(rank, ranks, timeout)
            yield card
    finally:
        board.remove("invitation")


def _serve(board: _Board, ranks: Sequence[int], timeout: float) -> Meeting:
    # A secret that the user has chosen is better, since it never passes through torch's store.
    secret = "" if os.environ.get("LOCKSTEP_JOB_SECRET") else secrets.token_hex(16)
    cards = []
    try:
        for card in _collect_cards(board, ranks, timeout):
            cards.append(card)
        host = _address_for(cards, board.store)
        server = _core.StoreServer(host, 0, secret)
    except _core.Error as error:
        for card in cards:
            board.post(card["reply_to"], {"error": str(error)})
        raise
    for card in cards:
        board.post(card["reply_to"], {"host": host, "port": server.port, "secret": secret})
    return Meeting(host, server.port, secret, server)


def _join(board: _Board, ranks: Sequence[int], timeout: float) -> Meeting:
    """Answers every invitation that it sees, since the first may be a dead process's."""
    reply_to = uuid.uuid4().hex
    card = {"network": _network_identity(), "address": _own_address(board.store)}
    posted = set()
    try:
        for _ in _polls(timeout):
            # If it were read after the reply, it might be the invitation to the next meeting.
            invitation = board.read("invitation")
            if reply := board.read(reply_to):
                break
            if invitation and (topic := f"{invitation}/{dist.get_rank()}") not in posted:
                posted.add(topic)
                board.post(topic, card | {"reply_to": reply_to})
        else:
            raise _absence(ranks[0], ranks, timeout)
    finally:
        for topic in (*posted, reply_to):
            board.remove(topic)
    if "error" in reply:
        raise _core.CommError(f"rank {ranks[0]}: {reply['error']}")
    return Meeting(**reply)


def meet(
    ranks: Sequence[int],
    timeout: float,
    occasion: int = 0,
    check: Callable[[], None] = lambda: None,
) -> Meeting:
    """All of these global ranks call it, and only those that give the same `occasion` meet.

    `check` is called again and again during each wait, and may raise to end it.
    """
    board = _Board(f"{','.join(map(str, ranks))}/{occasion}", check)
    return (_serve if dist.get_rank() == ranks[0] else _join)(board, ranks, timeout)


def count_ranks_on_host() -> int:
    """How many of the trainer's ranks run on this host, for jobs whose launcher does not say.

    All ranks that start an engine call this at about the same time. A rank that does not call it
    counts as one of this host's, so that the engines never take more cores or memory than it has.
    """
    board, here = _Board("hosts"), _network_identity()
    board.post(dist.get_rank(), here)
    hosts = dict.fromkeys(range(dist.get_world_size()))
    for _ in _polls(_CENSUS_SECONDS):
        hosts = {rank: host or board.read(rank) for rank, host in hosts.items()}
        if all(hosts.values()):
            break
    else:
        warnings.warn(
            "some ranks have not said where they run, and count as this host's; "
            "set LOCAL_WORLD_SIZE to the number of ranks on it",
            stacklevel=1,
        )
    return sum(host in (here, None) for host in hosts.values())
