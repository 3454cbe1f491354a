"""Takes the ranks that hold a trainer's tensors through a weight update together.

Each step (a whole dict or list, or one item of a stream) starts with a roll call among the engine's
ranks. If the tensors' mesh reaches beyond them, another follows among all ranks that take part.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lockstep import _adapters, _core
from lockstep._verl.peers import Attempt, Peers, require_agreement
from lockstep._verl.shards import LocalShards

_BATCH = " (with a dict or list)"
_END = " (at the end of its tensors)"

Step = tuple[str, LocalShards]
"""What a rank is about to do, in words, and with which tensors."""


def _shards_of(items: Iterable[Any]) -> LocalShards:
    shards = LocalShards()
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise _core.InvalidArgument(
                f"named_tensors must hold (name, tensor) pairs, but has a {type(item).__name__}"
            )
        shards.add(*item)
    return shards


def _steps(named_tensors: Any, load_format: str | None) -> Iterator[Step]:
    if load_format not in (None, "direct"):
        raise _core.InvalidArgument(f'load_format is {load_format!r}; it must be None or "direct"')
    if isinstance(named_tensors, Mapping):
        yield _BATCH, _shards_of(named_tensors.items())
    elif isinstance(named_tensors, list | tuple):
        yield _BATCH, _shards_of(named_tensors)
    elif isinstance(named_tensors, Iterable):
        for item in named_tensors:
            shards = _shards_of([item])
            yield f' (at the tensor "{item[0]}")', shards
        yield _END, LocalShards()
    else:
        raise _core.InvalidArgument(
            f"named_tensors is a {type(named_tensors).__name__}, not a dict or iterable of pairs"
        )


def _single_step(named_tensors: Any) -> Iterator[Step]:
    """A generator, so that its errors come within the roll call."""
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    yield "", _shards_of(pairs)


def _describe_adapter(name: Any, config: Any) -> str:
    checksum = zlib.crc32(_adapters.config_json(config).encode())
    return f' (of "{_adapters.checked_name(name)}", with the config {checksum:08x})'


class Updater:
    def __init__(self, engine: _core.Engine, peers: Peers, timeout: float) -> None:
        self._engine = engine
        self._peers = peers
        self._timeout = timeout
        self._call = ""
        self._parties: dict[frozenset[int], Peers] = {}  # Connecting is slow, so they are kept.
        self._party: Peers | None = None  # All who take part, if they are more than `peers`.
        self._previous_party: Peers | None = None

    def update(self, named_tensors: Any, load_format: str | None) -> int:
        with self._making("update_weights_from_tensor"):
            return self._run(_steps(named_tensors, load_format))

    def update_adapter(self, name: str, named_tensors: Any, config: Any) -> int:
        with self._making("load_lora_adapter_from_tensors"):
            _, tensors, holders = self._next_step(
                _single_step(named_tensors), lambda: _describe_adapter(name, config)
            )
            text = _adapters.config_json(config)
            return self._engine.update_adapter(name, text, tensors, shard_holders=holders)

    @contextlib.contextmanager
    def _making(self, call: str) -> Iterator[None]:
        self._call = call
        self._previous_party, self._party = self._party, None
        try:
            yield
        except _core.CommError as error:
            self._dismiss(self._party, error)
            raise

    def close(self) -> None:
        for party in self._parties.values():
            party.close()

    def _run(self, steps: Iterator[Step]) -> int:
        step, tensors, holders = self._next_step(steps)
        if step == _BATCH:
            return self._engine.update_weights(tensors, shard_holders=holders)
        update = self._engine.begin_update()
        try:
            while step != _END:
                update.put(tensors, holders)
                del tensors  # The iterator may need the memory for its next item.
                step, tensors, holders = self._next_step(steps)
            return update.commit()
        except BaseException as error:
            update.abandon(f"{type(error).__name__}: {error}")
            raise

    def _next_step(
        self, steps: Iterator[Step], describe: Callable[[], str] = str
    ) -> tuple[str, list[_core.NamedTensor], _core.Group | None]:
        """Returns once every rank has the same step before it, with the same `describe()`."""
        own, shards = Attempt(self._call), LocalShards()
        try:
            own.step, shards = next(steps)
            own.note = sorted(shards.holders)
            own.step += describe()  # After the note, with which its error reaches all holders.
        except BaseException as error:
            own.error = error
        is_wide = self._meet_in_engine(own)
        if self._party is None:
            return own.step, shards.tensors, None
        require_agreement(own, self._party.roll_call(own))
        return own.step, shards.tensors, self._party.group if is_wide else None

    def _meet_in_engine(self, own: Attempt) -> bool:
        """Finds the party, and says whether this step has shards outside the engine.

        Errors are left to the party's roll call, if all of the engine's ranks can come to it.
        """
        try:
            answers = self._peers.roll_call(own)
            if any(answer.call != own.call for answer in answers):
                require_agreement(own, answers)
            holders = {rank for answer in answers for rank in answer.note or ()}
            if outsiders := holders.difference(self._peers.ranks):
                self._widen_party(outsiders)
            if self._party is None:
                require_agreement(own, answers)
        except BaseException as error:
            # Before any tensor has shown its mesh, the likeliest to be waiting are last time's.
            self._dismiss(self._party or self._previous_party, error)
            raise
        return bool(outsiders)

    def _widen_party(self, outsiders: set[int]) -> None:
        ranks = frozenset(outsiders).union((self._party or self._peers).ranks)
        if ranks not in self._parties:
            self._parties[ranks] = Peers(sorted(ranks), self._timeout)
        self._party = self._parties[ranks]

    def _dismiss(self, party: Peers | None, error: BaseException) -> None:
        """Its ranks all get an error, and connect anew for the next update."""
        self._party = None
        if party is not None:
            party.fail(error)
            self._parties.pop(frozenset(party.ranks)).close()
