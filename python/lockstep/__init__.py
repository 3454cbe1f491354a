"""A distributed LLM inference engine that gives the same bits on every layout."""

from typing import TYPE_CHECKING

from lockstep import distributed
from lockstep._core import VERSION as _VERSION
from lockstep._core import (
    CommError,
    EngineError,
    Error,
    InvalidArgument,
    ModelError,
    NotServing,
)
from lockstep._engine.plugins import add_installed_plugins
from lockstep.client import Client
from lockstep.image_processor import ImageProcessor
from lockstep.inputs import TextPrompt, TokensPrompt
from lockstep.llm import LLM
from lockstep.lora import LoRARequest
from lockstep.outputs import CompletionOutput, Logprob, RequestOutput
from lockstep.sampling_params import SamplingParams
from lockstep.weights import WeightUpdate, digest, send_weights

__version__ = _VERSION

# VerlEngine is left out, so that `from lockstep import *` works without torch.
__all__ = [
    "LLM",
    "Client",
    "CommError",
    "CompletionOutput",
    "EngineError",
    "Error",
    "ImageProcessor",
    "InvalidArgument",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "NotServing",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "WeightUpdate",
    "__version__",
    "digest",
    "distributed",
    "send_weights",
]

add_installed_plugins()

if TYPE_CHECKING:
    from lockstep.verl_engine import VerlEngine as VerlEngine
else:

    def __getattr__(name: str) -> object:
        if name != "VerlEngine":
            raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
        from lockstep.verl_engine import VerlEngine  # It imports torch, which is optional.

        return VerlEngine
