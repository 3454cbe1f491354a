"""Loads the adapters that LoRARequests name, and removes the longest unused ones."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lockstep import _core
from lockstep._convert.adapters import checked_name, checked_path
from lockstep.lora import LoRARequest

LoRARequests = LoRARequest | str | Sequence[LoRARequest | str | None] | None


def _one_for_each(given: Any, count: int) -> list[LoRARequest | None]:
    each = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count:
        raise _core.InvalidArgument(f"there are {count} prompts, but {len(each)} LoRA requests")
    if not all(isinstance(one, LoRARequest | str | None) for one in each):
        raise _core.InvalidArgument(f"lora_request cannot be {given!r:.80}; use a LoRARequest")
    return [LoRARequest(one) if isinstance(one, str) else one for one in each]


def name_of(request: LoRARequest | str | None) -> str:
    """Of one request's adapter, or empty."""
    return _choice(_one_for_each(request, 1)[0]).name


class Choice(NamedTuple):
    """A request's adapter, or none."""

    name: str = ""
    source: str = ""
    """The path that the caller has named, if any."""


def _choice(request: LoRARequest | None) -> Choice:
    return Choice(checked_name(request.lora_name), _identity(request)[1]) if request else Choice()


def _identity(request: LoRARequest) -> tuple[int, str]:
    return request.lora_int_id, checked_path(request.lora_path or "")


def _to_load(requests: Sequence[LoRARequest | None]) -> list[LoRARequest]:
    by_name: dict[str, LoRARequest] = {}
    for request in requests:
        if request is None or not request.lora_path:
            continue
        first = by_name.setdefault(request.lora_name, request)
        if _identity(first) != _identity(request):
            raise _core.InvalidArgument(f"{first} and {request} need names of their own")
    return list(by_name.values())


class AdapterCache:
    """The adapters that LoRARequests have loaded, of which it keeps the `capacity` last used."""

    def __init__(self, capacity: object) -> None:
        if capacity is not None and not (isinstance(capacity, int) and capacity > 0):
            raise _core.InvalidArgument(f"max_cpu_loras cannot be {capacity!r}")
        self._capacity = capacity
        self._loading = threading.Lock()
        self._loaded: dict[str, tuple[int, str]] = {}  # In the order of their last use.
        self._changed = threading.Condition()  # It guards _users and _queue.
        self._users: Counter[str] = Counter()  # How many running prompts use each adapter.
        self._queue: dict[object, Counter[str]] = {}  # The calls that wait to start, in order.

    @contextlib.contextmanager
    def serving(
        self, engine: _core.Engine, given: LoRARequests, count: int
    ) -> Iterator[list[Choice]]:
        """Yields each prompt's adapter. No other call replaces those until the block ends."""
        requests = _one_for_each(given, count)
        choices = [_choice(request) for request in requests]
        names = Counter(choice.name for choice in choices if choice.name)
        if not names:
            yield choices
            return
        # A forked child, or a thread with an open update, would wait for the locks below for ever.
        # This raises for them first.
        engine.check_serving()
        wanted = _to_load(requests)
        with contextlib.ExitStack() as stack:
            with self._first_in_queue(names):
                stale = {one.lora_name for one in wanted if self._is_stale(engine, one)}
                with self._changed:
                    self._changed.wait_for(lambda: stale.isdisjoint(self._users))
                with self._loading:
                    for request in wanted:
                        self._load(engine, request)
                    stack.enter_context(self._using(names))
                    self._evict(engine)
            yield choices

    @contextlib.contextmanager
    def _first_in_queue(self, names: Counter[str]) -> Iterator[None]:
        """Waits for the earlier calls that name any of these adapters.

        Otherwise a stream of new users could keep a call that replaces an adapter waiting for ever.
        """
        ticket = object()

        def is_first() -> bool:
            return next(call for call, its in self._queue.items() if its & names) is ticket

        try:
            with self._changed:
                self._queue[ticket] = names
                self._changed.wait_for(is_first)
            yield
        finally:
            with self._changed:
                self._queue.pop(ticket, None)
                self._changed.notify_all()

    @contextlib.contextmanager
    def _using(self, names: Counter[str]) -> Iterator[None]:
        with self._changed:
            self._users += names
        try:
            yield
        finally:
            with self._changed:
                self._users -= names
                self._changed.notify_all()

    def _is_stale(self, engine: _core.Engine, request: LoRARequest) -> bool:
        identity, loaded = _identity(request), self._loaded.get(request.lora_name)
        source = engine.adapters().get(request.lora_name, {}).get("source")
        if loaded is None:
            return request.load_inplace or source != identity[1]
        # An empty source means that update_adapter() has replaced the folder's tensors. Keep those.
        return request.load_inplace or loaded != identity or source not in (identity[1], "")

    def _load(self, engine: _core.Engine, request: LoRARequest) -> None:
        name, identity = request.lora_name, _identity(request)
        if self._is_stale(engine, request):
            engine.load_adapter(name, identity[1])
        self._loaded.pop(name, None)
        self._loaded[name] = identity

    def _evict(self, engine: _core.Engine) -> None:
        if self._capacity is None:
            return
        adapters = engine.adapters()
        # An adapter that came from tensors has no folder to be loaded from again, so it stays.
        reloadable = [name for name in self._loaded if adapters.get(name, {}).get("source")]
        unused = [name for name in reloadable if name not in self._users]
        for name in unused[: max(0, len(reloadable) - self._capacity)]:
            engine.remove_adapter(name)
            del self._loaded[name]
