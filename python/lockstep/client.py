"""Drives `lockstep serve` from a trainer. See docs/reference/server.md."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

from lockstep import _core
from lockstep._convert import safetensors
from lockstep._convert.arrays import Array, NamedTensors, each_pair
from lockstep.llm import Running

_File = str | os.PathLike[str]

_ERRORS = {409: _core.NotServing, 429: _core.NotServing, 503: _core.NotServing}
_CONNECT_SECONDS = 30
# With these, a host that has gone silent for a minute counts as dead.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


class Client:
    """Its methods are LLM's, and `generate` is VerlEngine's. Any thread may call them.

    They raise InvalidArgument, NotServing or EngineError as the server says, and CommError if it
    cannot be reached or is silent for `timeout` seconds. Nothing is tried twice.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        timeout: float | None = 3600,
        *,
        ca_file: _File | None = None,
        cert_file: _File | None = None,
        key_file: _File | None = None,
    ) -> None:
        """`api_key` is by default LOCKSTEP_API_KEY. `url` may be OpenAI's, which ends in /v1.

        With https, `ca_file` stands in for the system's authorities, and the other two files are
        for a server that asks for a certificate.
        """
        self._url = urlsplit(url)
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise _core.InvalidArgument(f"expected a URL such as http://host:8000, not {url!r}")
        is_secure = self._url.scheme == "https"
        if not is_secure and (ca_file or cert_file or key_file):
            raise _core.InvalidArgument(f"certificates need a URL with https://, not {url!r}")
        self._tls = _tls_context(ca_file, cert_file, key_file) if is_secure else None
        self._prefix = self._url.path.rstrip("/").removesuffix("/v1")
        key = api_key or os.environ.get("LOCKSTEP_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._timeout = timeout

    def wait_until_ready(self, timeout: float = 600) -> None:
        """Returns once the server answers, which it does only after it has loaded the model."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                self._call("GET", "/health", timeout=max(deadline - time.monotonic(), 0.1))
                return
            except _core.CommError as error:
                # Only a server that is up can refuse a certificate, or have its own refused.
                if time.monotonic() > deadline or _is_tls_refusal(error.__context__):
                    raise
                time.sleep(0.1)

    def status(self) -> str:
        """One of "ok", "paused", "asleep" and "missing_weights"."""
        return str(self._call("GET", "/health")["status"])

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        **arguments: Any,
    ) -> Any:
        """`arguments` are the other fields of /generate, such as return_logprob and rid."""
        if arguments.get("stream"):
            raise _core.InvalidArgument("Client does not stream; use an HTTP library for that")
        given = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids}
        return self._post("/generate", **given, **arguments)

    def abort(self, rid: str | None = None) -> int:
        """Ends the requests with that id, or all, with their partial output. Returns how many."""
        return int(self._post("/abort_request", rid=rid, abort_all=rid is None)["aborted"])

    def pause(self, *, running: Running = "finish") -> None:
        self._post("/pause", mode=running)

    def resume(self) -> None:
        self._post("/resume")

    def is_paused(self) -> bool:
        return bool(self._call("GET", "/is_paused")["is_paused"])

    def update_weights(self, named_tensors: NamedTensors, *, running: Running = "finish") -> int:
        """One transaction. Returns the new version.

        A dict or list goes in one upload, whose names and shapes are checked before the first
        write. An iterator goes tensor by tensor. If the update fails after a write, the server
        refuses requests until all tensors have come again. Senders take turns.
        """
        pairs = each_pair(named_tensors)
        if isinstance(named_tensors, Collection):
            return int(self._upload(list(pairs), begin=1, mode=running)["weight_version"])
        update_id = self._upload([_first(pairs)], begin=1, more=1, mode=running)["update_id"]
        try:
            for pair in pairs:
                self._upload([pair], update_id=update_id, more=1)
        except BaseException:
            with contextlib.suppress(_core.Error):
                self._call("DELETE", f"/weights?update_id={update_id}", timeout=_CONNECT_SECONDS)
            raise
        return int(self._call("PUT", f"/weights?update_id={update_id}")["weight_version"])

    def update_weights_from_disk(
        self, path: str | os.PathLike[str], *, running: Running = "finish", revision: str = "main"
    ) -> int:
        """`path` is a path on the server's machine, or a hub name."""
        reply = self._post(
            "/update_weights_from_disk", model_path=os.fspath(path), mode=running, revision=revision
        )
        return int(reply["weight_version"])

    @property
    def model_commit(self) -> str | None:
        commit: str | None = self._call("GET", "/get_model_commit")["model_commit"]
        return commit

    @property
    def weight_version(self) -> int:
        reply = self._call("GET", "/get_weight_version")
        return int(reply.get("weight_version_number", reply["weight_version"]))

    def weights_digest(self) -> str:
        return str(self._call("GET", "/weights/digest")["digest"])

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, running: Running = "finish"
    ) -> int:
        """Adds or replaces an adapter, and returns its version. The server opens `path`."""
        reply = self._post(
            "/v1/load_lora_adapter", lora_name=name, lora_path=os.fspath(path), mode=running
        )
        return int(reply["adapter_version"])

    def remove_adapter(self, name: str, *, running: Running = "finish") -> None:
        self._post("/v1/unload_lora_adapter", lora_name=name, mode=running)

    def sleep(
        self, level: int = 1, tags: Iterable[str] | None = None, *, running: Running = "finish"
    ) -> None:
        self._post("/sleep", level=level, tags=tags, mode=running)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        self._post("/wake_up", tags=tags)

    def is_sleeping(self) -> bool:
        return bool(self._call("GET", "/is_sleeping")["is_sleeping"])

    def reset_prefix_cache(self) -> bool:
        return bool(self._post("/reset_prefix_cache")["success"])

    def _post(self, path: str, /, **fields: Any) -> Any:
        try:
            body = json.dumps(fields, default=_to_json).encode()
        except (TypeError, ValueError) as error:
            raise _core.InvalidArgument(f"the arguments must be JSON: {error}") from None
        return self._call("POST", path, body, {"Content-Type": "application/json"})

    def _upload(self, pairs: Sequence[tuple[str, Array]], **query: object) -> Any:
        stream = safetensors.Stream(pairs)
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(stream.size)}
        return self._call("PUT", f"/weights?{urlencode(query)}", stream, headers)

    def _call(
        self,
        method: str,
        target: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Any:
        try:
            with contextlib.closing(self._connect(timeout or self._timeout)) as connection:
                all_headers = {**self._headers, **(headers or {})}
                # A server that refuses an upload may stop reading it. Its reply still says why.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError, ssl.SSLEOFError):
                    connection.request(method, self._prefix + target, body, all_headers)
                response = connection.getresponse()
                return _parse_reply(response.status, response.read())
        except (OSError, http.client.HTTPException) as error:
            raise _core.CommError(f"{method} {target} at {self._url.netloc}: {error!r}") from None

    def _connect(self, timeout: float | None) -> http.client.HTTPConnection:
        host, seconds = self._url.netloc, min(timeout or 1e9, _CONNECT_SECONDS)
        connection = (
            http.client.HTTPSConnection(host, timeout=seconds, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, timeout=seconds)
        )
        connection.connect()
        connection.sock.settimeout(timeout)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.sock.setsockopt(socket.IPPROTO_TCP, option, value)
        return connection


def _tls_context(
    ca_file: _File | None, cert_file: _File | None, key_file: _File | None
) -> ssl.SSLContext:
    def refuse_password() -> str:
        raise _core.InvalidArgument(f"the key in {key_file or cert_file} is encrypted")

    if key_file and not cert_file:
        raise _core.InvalidArgument("key_file needs cert_file")
    files = f"ca_file {ca_file}"
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            files = f"cert_file {cert_file} with its key"
            context.load_cert_chain(cert_file, key_file, refuse_password)
    except OSError as error:
        raise _core.InvalidArgument(f"cannot use {files}: {error}") from None
    return context


def _is_tls_refusal(error: BaseException | None) -> bool:
    return isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)


def _first(pairs: Iterable[tuple[str, Array]]) -> tuple[str, Array]:
    for pair in pairs:
        return pair
    raise _core.InvalidArgument("the update has no tensors")


def _to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"one is a {type(value).__name__}")


def _parse_reply(status: int, body: bytes) -> Any:
    try:
        reply = json.loads(body)
        if status == 200:
            return reply
        message = reply["error"]["message"]
    except (ValueError, LookupError, TypeError):  # A proxy's page, perhaps.
        raise _core.CommError(f"the server answers HTTP {status}: {body[:200]!r}") from None
    fallback = _core.EngineError if status >= 500 else _core.InvalidArgument
    raise _ERRORS.get(status, fallback)(message)
