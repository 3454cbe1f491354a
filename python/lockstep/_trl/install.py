"""Makes TRL's modules use our classes where they would use vLLM."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import trl
from trl import import_utils

from lockstep._core import InvalidArgument

# Our classes extend private methods, which change from one minor release to the next.
_RELEASE = "1.20"

# These ask whether vLLM is there before they use a class that we replace.
_ASKING = (
    "trl.generation.vllm_client",
    "trl.generation.vllm_generation",
    "trl.generation.weight_transfer",
    "trl.trainer.distillation_trainer",
    "trl.trainer.grpo_trainer",
)


def install(engine_options: Mapping[str, Any]) -> None:
    if trl.__version__.split(".")[:2] != _RELEASE.split("."):
        raise InvalidArgument(
            f"TRL {trl.__version__} is not supported; pip install 'trl=={_RELEASE}.*'"
        )
    with _without_vllm():
        for name in _ASKING:
            vars(importlib.import_module(name))["is_vllm_available"] = _present

    from lockstep._trl.client import ServerClient, TransferClient
    from lockstep._trl.generation import Generation

    Generation.engine_options = dict(engine_options)
    for ours in (ServerClient, TransferClient, Generation):
        _rebind(ours.__mro__[1], ours)


def _present(min_version: str | None = None) -> bool:
    return True


def _absent(min_version: str | None = None) -> bool:
    return False


@contextlib.contextmanager
def _without_vllm() -> Iterator[None]:
    """An installed vLLM is then never imported, and so cannot fail or take a device."""
    real = import_utils.is_vllm_available
    import_utils.is_vllm_available = _absent
    try:
        yield
    finally:
        import_utils.is_vllm_available = real


def _rebind(theirs: type, ours: type) -> None:
    """In the module that defines it, and in each of TRL's that has imported it already."""
    for name, module in list(sys.modules.items()):
        if name.startswith("trl.") and vars(module).get(theirs.__name__) is theirs:
            setattr(module, theirs.__name__, ours)
