"""A trainer's end of vLLM's routes for weights. See docs/reference/broadcasts.md."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

from lockstep import _core
from lockstep._transfer import groups
from lockstep.client import Client

Pair = tuple[str, torch.Tensor]

_BUCKET_BYTES = 256 << 20
_TIMEOUT = timedelta(hours=1)  # As Client's. The server gives up first, and says why.


class Sender:
    """Broadcasts weights to one server, or uploads them if the server cannot join a group."""

    def __init__(
        self, url: str, device: torch.device | str | int, port: int = 0, api_key: str | None = None
    ) -> None:
        """The server meets the trainer at `port`, which by default is any free one."""
        self._client = Client(url, api_key)
        self._device = torch.device(device)
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._is_updating = False
        self._sent: set[str] = set()
        self._channel: _Broadcasts | _Uploads | None = self._connect(port)

    def _connect(self, port: int) -> "_Broadcasts | _Uploads":
        try:
            return _Broadcasts(self._client, self._device, port)
        except _core.NotServing as refusal:
            logging.getLogger(__name__).warning("weights will go by HTTP, since %s", refusal)
            return _Uploads(self._client)

    @contextlib.contextmanager
    def update(self) -> Iterator[None]:
        """Makes one transaction of all that is sent within it. An exception abandons it."""
        if self._is_updating:
            yield
            return
        channel = self._channel = self._channel or self._connect(0)
        self._is_updating = True
        self._sent.clear()
        try:
            channel.start()
            yield
            channel.commit()
        except BaseException:
            with contextlib.suppress(_core.Error):
                channel.abandon()
            self.close()  # The group may be out of step, so the next update makes a new one.
            raise
        finally:
            self._is_updating = False

    def send(
        self, metadata: Iterable[tuple[str, str, Sequence[int]]], named_tensors: Iterable[Pair]
    ) -> None:
        """`metadata` has each tensor's name, the dtype to send it in, and its shape."""
        with self.update():
            channel = self._channel
            assert channel is not None
            bucket: list[Pair] = []
            size = 0
            for (_, dtype, _), (name, tensor) in zip(metadata, named_tensors, strict=True):
                # The server would take a second bucket of it for a retry, and not receive that.
                if name in self._sent:
                    raise _core.InvalidArgument(f"the update has {name} twice")
                self._sent.add(name)
                # A copy, since a gathered or merged tensor lasts only until the next one.
                values = torch.empty(
                    tensor.shape, dtype=getattr(torch, dtype), device=channel.device
                )
                bucket.append((name, values.copy_(tensor.detach())))
                size += values.nbytes
                if size >= _BUCKET_BYTES:
                    channel.put(bucket)
                    bucket, size = [], 0
            if bucket:
                channel.put(bucket)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if isinstance(channel, _Broadcasts):
            channel.close()


class _Broadcasts:
    def __init__(self, client: Client, device: torch.device, port: int) -> None:
        self._client = client
        self._name = f"trainer-{os.urandom(8).hex()}"
        self._store = _open_store(client, port)
        groups.offer(self._store, 0, device)
        place = {"master_address": self._store.host, "master_port": self._store.port}
        pair = {"rank_offset": 1, "world_size": 2, "backend": "torch", "group_name": self._name}
        client._post("/init_weight_transfer_engine", init_info=place | pair)
        backend = groups.agreed_backend(self._store)
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._group = groups.join_pair(self._store, backend, 0, _TIMEOUT)

    def start(self) -> None:
        self._post("/start_weight_update")

    def put(self, bucket: Sequence[Pair]) -> None:
        info = {
            "names": [name for name, _ in bucket],
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
            "shapes": [tensor.shape for _, tensor in bucket],
        }
        self._synchronize()
        sent: futures.Future[None] = futures.Future()
        # On a thread that can be left behind, since a collective without its peer may never end.
        threading.Thread(target=self._broadcast, args=(bucket, sent), daemon=True).start()
        self._post("/update_weights", update_info=info)
        sent.result()

    def _broadcast(self, bucket: Sequence[Pair], sent: futures.Future[None]) -> None:
        try:
            for work in [groups.broadcast(self._group, tensor, _TIMEOUT) for _, tensor in bucket]:
                work.wait()
            self._synchronize()
            sent.set_result(None)
        except Exception as error:
            sent.set_exception(error)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def commit(self) -> None:
        self._post("/finish_weight_update", complete=True)

    def abandon(self) -> None:
        self._post("/finish_weight_update", complete=False)

    def close(self) -> None:
        with contextlib.suppress(_core.Error):
            self._post("/destroy_weights_update_group")
        self._group.abort()
        del self._group, self._store

    def _post(self, path: str, **fields: Any) -> Any:
        return self._client._post(path, group_name=self._name, **fields)


class _Uploads:
    device = torch.device("cpu")

    def __init__(self, client: Client) -> None:
        self._client = client
        self._update_id: int | None = None

    def start(self) -> None:
        self._update_id = None

    def put(self, bucket: Sequence[Pair]) -> None:
        query = {"begin": 1} if self._update_id is None else {"update_id": self._update_id}
        self._update_id = self._client._upload(bucket, more=1, **query)["update_id"]

    def commit(self) -> None:
        if self._update_id is None:
            raise _core.InvalidArgument("the update has no tensors")
        self._client._call("PUT", f"/weights?update_id={self._update_id}")

    def abandon(self) -> None:
        if self._update_id is not None:
            self._client._call("DELETE", f"/weights?update_id={self._update_id}")


def _open_store(client: Client, port: int) -> TCPStore:
    """The store has no key, so it listens only on the address that leads to the server."""
    try:
        with contextlib.closing(client._connect(None)) as connection:
            family, host = connection.sock.family, connection.sock.getsockname()[0]
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise _core.CommError(f"cannot open a port for the server to join: {error}") from None
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, 2, True, _TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )
