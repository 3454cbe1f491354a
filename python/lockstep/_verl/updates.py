"""Takes the ranks that hold a trainer's tensors through a weight update together.

An update runs in steps: a whole dict or list is one step, and so is each item of a stream. A step
starts with a roll call, in which each of the engine's ranks tells the others what it is about to
do, or which error it has met. The tensors may be sharded over the ranks of several engines. All
those ranks then form a "party", and a second roll call follows among them.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from lockstep import _core
from lockstep._convert.adapters import checked_name, config_json
from lockstep._convert.arrays import NamedTensors, each_pair
from lockstep._verl.failures import failures
from lockstep._verl.peers import Attempt, Peers, require_agreement
from lockstep._verl.shards import LocalShards

_BATCH = " (with a dict or list)"
_END = " (at the end of its tensors)"
_ADAPTER = ""
# When the engine raises one of these, it does so on every rank that holds shards.
_REFUSALS = (_core.InvalidArgument, _core.ModelError, _core.NotServing)

Step = tuple[str, LocalShards]
"""What a rank is about to do, in words, and with which tensors."""


def _steps(named_tensors: NamedTensors, load_format: str | None) -> Iterator[Step]:
    if load_format not in (None, "direct"):
        raise _core.InvalidArgument(f'load_format is {load_format!r}; it must be None or "direct"')
    if isinstance(named_tensors, Mapping | list | tuple):
        yield _BATCH, LocalShards.of(named_tensors)
        return
    for name, tensor in each_pair(named_tensors):
        yield f' (at the tensor "{name}")', LocalShards.of([(name, tensor)])
    yield _END, LocalShards()


def _single_step(named_tensors: NamedTensors) -> Iterator[Step]:
    """It is a generator, so that its errors arise where the roll call reports them to all ranks."""
    yield _ADAPTER, LocalShards.of(named_tensors)


def _raising(error: BaseException) -> Iterator[Step]:
    yield from ()
    raise error


def _describe_adapter(name: Any, config: Any) -> str:
    checksum = zlib.crc32(config_json(config).encode())
    return f' (of "{checked_name(name)}", with the config {checksum:08x})'


class Updater:
    def __init__(self, engine: _core.Engine, peers: Peers, timeout: float) -> None:
        self._engine = engine
        self._peers = peers
        self._timeout = timeout
        self._call = ""
        self._parties: dict[frozenset[int], Peers] = {}  # Connecting is slow, so they are kept.
        self._party: Peers | None = None  # This update's, once a tensor has shown that it has one.
        # Whether other engines may be waiting for this one. Only a later tensor would name them.
        self._may_be_awaited = False
        self._shared_error: BaseException | None = None  # An error that the whole party raises.

    def update(self, named_tensors: NamedTensors, load_format: str | None) -> int:
        with self._making("update_weights_from_tensor"):
            return self._run(_steps(named_tensors, load_format))

    def update_adapter(self, name: str, named_tensors: NamedTensors, config: Any) -> int:
        with self._making("load_lora_adapter_from_tensors"):
            _, tensors, holders = self._next_step(
                _single_step(named_tensors), lambda: _describe_adapter(name, config)
            )
            text = config_json(config)
            with self._raised_by_all(*_REFUSALS):
                return self._engine.update_adapter(name, text, tensors, shard_holders=holders)

    @contextlib.contextmanager
    def _making(self, call: str) -> Iterator[None]:
        self._call = call
        self._party = None
        self._may_be_awaited = len(self._peers.ranks) < dist.get_world_size()
        try:
            yield
        except BaseException as error:
            self._spread(error)
            raise
        finally:
            self._shared_error = None  # Its traceback holds the tensors.

    @contextlib.contextmanager
    def _raised_by_all(self, *kinds: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except kinds as error:
            self._shared_error = error
            raise

    def _spread(self, error: BaseException) -> None:
        """Ends the waits of the ranks that do not know of the error."""
        if self._may_be_awaited:
            self._may_be_awaited = False
            failures.announce(error)
            for party in [party for party in self._parties.values() if party is not self._party]:
                self._dismiss(party, error)
        if self._party is not None and error is not self._shared_error:
            self._dismiss(self._party, error)

    def close(self) -> None:
        for party in self._parties.values():
            party.close()

    def _run(self, steps: Iterator[Step]) -> int:
        step, tensors, holders = self._next_step(steps)
        if step == _BATCH:
            with self._raised_by_all(*_REFUSALS):
                return self._engine.update_weights(tensors, shard_holders=holders)
        update = self._engine.begin_update()
        try:
            while step != _END:
                try:
                    with self._raised_by_all(*_REFUSALS):
                        update.put(tensors, holders)
                except BaseException as error:
                    if holders is not None:
                        raise
                    steps = _raising(error)  # The other ranks hear of it in the next roll call.
                del tensors  # The iterator may need the memory for its next item.
                step, tensors, holders = self._next_step(steps)
            with self._raised_by_all(*_REFUSALS):
                return update.commit()
        except BaseException as error:
            self._spread(error)  # First, since abandoning waits for the holders.
            update.abandon(f"{type(error).__name__}: {error}")
            raise

    def _next_step(
        self, steps: Iterator[Step], describe: Callable[[], str] = str
    ) -> tuple[str, list[_core.NamedTensor], _core.Group | None]:
        """Returns once all ranks are about to take the same step, with the same `describe()`."""
        own, shards = Attempt(self._call, note={"failures": failures.count}), LocalShards()
        is_last = False
        try:
            own.step, shards = next(steps)
            is_last = own.step in (_BATCH, _END, _ADAPTER)
            own.note["holders"] = sorted(shards.holders)
            # If this raises, the note above lets the error reach every holder of the shards.
            own.step += describe()
        except BaseException as error:
            own.error = error
        is_wide = self._meet_in_engine(own)
        if self._party is not None:
            self._meet_in_party(self._party, own)
        self._may_be_awaited &= not is_last
        return own.step, shards.tensors, self._party.group if self._party and is_wide else None

    def _meet_in_engine(self, own: Attempt) -> bool:
        """Finds the party, and says whether this step has shards outside the engine.

        Errors are left to the party's roll call, if all of the engine's ranks can come to it.
        """
        answers = self._peers.roll_call(own)
        if any(answer.call != own.call for answer in answers):
            require_agreement(own, answers)
        failures.count = max(answer.note["failures"] for answer in answers)
        holders = {rank for answer in answers for rank in answer.note.get("holders", ())}
        if outsiders := holders.difference(self._peers.ranks):
            self._widen_party(outsiders)
        if self._party is None:
            require_agreement(own, answers)
        return bool(outsiders)

    def _meet_in_party(self, party: Peers, own: Attempt) -> None:
        try:
            answers = party.roll_call(own)
        except _core.CommError as error:
            self._dismiss(party, error)
            failures.check(party.ranks)
            raise
        with self._raised_by_all(BaseException):
            require_agreement(own, answers)

    def _widen_party(self, outsiders: set[int]) -> None:
        ranks = frozenset(outsiders).union((self._party or self._peers).ranks)
        if ranks not in self._parties:
            check = functools.partial(failures.check, ranks)
            try:
                self._parties[ranks] = Peers(sorted(ranks), self._timeout, failures.count, check)
            except _core.CommError:
                check()
                self._may_be_awaited = False  # The others are not in this update.
                raise
        self._party = self._parties[ranks]

    def _dismiss(self, party: Peers, error: BaseException) -> None:
        """Gives all of the party's ranks an error. They connect anew for the next update."""
        if party is self._party:
            self._party = None
        party.fail(error)
        self._parties.pop(frozenset(party.ranks)).close()
