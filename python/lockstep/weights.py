"""Weight updates, for both the engine's side and a trainer's."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from types import TracebackType
from typing import Self

from lockstep import _core
from lockstep._convert.adapters import AdapterConfig, checked_name, config_json
from lockstep._convert.arrays import Array, NamedTensors, each_tensor
from lockstep._convert.options import Quantization, dtype_name, split_quantization
from lockstep._engine.hosts import Host, cause_of
from lockstep.distributed.group import ProcessGroup, core_group

__all__ = ["WeightUpdate", "digest", "send_weights"]


def digest(
    named_tensors: NamedTensors,
    dtype: object = "bfloat16",
    quantization: Quantization = None,
    *,
    adapters: Mapping[str, tuple[NamedTensors, AdapterConfig]] | None = None,
) -> str:
    """What LLM.weights_digest() returns once an engine with those options holds these tensors.

    `quantization` is the engine's option, or the quantization_config of its checkpoint.
    `adapters` has, by name, the tensors and the config of each adapter that it holds too.
    """
    loras = {
        checked_name(name): (config_json(config), list(each_tensor(tensors)))
        for name, (tensors, config) in (adapters or {}).items()
    }
    tensors = list(each_tensor(named_tensors))
    method, config = split_quantization(quantization)
    return _core.digest(tensors, dtype_name(dtype), method, json.dumps(config), loras)


@contextlib.contextmanager
def _abandoned_on_error(update: _core.WeightUpdate | _core.WeightSender) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        update.abandon(cause_of(error))
        raise


def update(host: Host, engine: _core.Engine, named_tensors: NamedTensors, running: str) -> int:
    """The body of LLM.update_weights()."""
    with host.checking():
        choice = _core.running_requests(running)
        whole = list(each_tensor(named_tensors)) if isinstance(named_tensors, Collection) else None
    if whole is not None:
        return engine.update_weights(whole, choice)
    transaction = engine.begin_update(choice)
    with _abandoned_on_error(transaction):
        for tensor in each_tensor(named_tensors):
            transaction.put([tensor])
        return transaction.commit()


def send_weights(group: ProcessGroup, named_tensors: NamedTensors) -> None:
    """A trainer's side of LLM.receive_weights(), which all other members of the group call.

    Returns once they have committed, and raises InvalidArgument if one has refused.
    """
    sender = _core.WeightSender(core_group(group))
    with _abandoned_on_error(sender):
        for tensor in each_tensor(named_tensors):
            sender.put(tensor)
        sender.commit()


class WeightUpdate:
    """What LLM.weight_update() returns. Its `with` block is one transaction."""

    def __init__(self, host: Host, running: str) -> None:
        self.version: int | None = None
        """The new version, once the block has ended well."""
        self._host = host
        with host.checking():
            self._running = _core.running_requests(running)
        self._begun: _core.WeightUpdate | None = None

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    def __enter__(self) -> Self:
        self._host.call(self._begin)
        return self

    def put(self, name: str, tensor: Array) -> None:
        """Checks the tensor and writes it. It may be changed as soon as this returns."""
        self.put_all([(name, tensor)])

    def put_all(self, named_tensors: NamedTensors) -> None:
        """Like put() for several tensors, which are all checked first. An error ends the update."""
        self._host.call(lambda _: self._put(named_tensors))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.version = self._host.call(lambda _: self._transaction().commit())
        else:
            self._host.call(lambda _: self._transaction().abandon(cause_of(error)))

    def _begin(self, engine: _core.Engine) -> None:
        self._begun = engine.begin_update(self._running)

    def _put(self, named_tensors: NamedTensors) -> None:
        with _abandoned_on_error(self._transaction()):
            self._transaction().put(list(each_tensor(named_tensors)))

    def _transaction(self) -> _core.WeightUpdate:
        if self._begun is None:
            raise _core.InvalidArgument("use it as in `with llm.weight_update() as update:`")
        return self._begun
