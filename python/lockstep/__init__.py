"""A distributed LLM inference engine that gives the same bits on every layout."""

from importlib import import_module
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
from lockstep.async_llm import AsyncEngineArgs, AsyncLLM, AsyncWeightUpdate
from lockstep.client import Client
from lockstep.image_processor import ImageProcessor
from lockstep.inputs import TextPrompt, TokensPrompt
from lockstep.llm import LLM
from lockstep.lora import LoRARequest
from lockstep.outputs import CompletionOutput, Logprob, RequestOutput
from lockstep.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from lockstep.weights import WeightUpdate, digest, send_weights

__version__ = _VERSION

# By name, its module. torch is optional, so these are imported on demand and are not in __all__.
_NEEDING_TORCH = {"VerlEngine": "verl_engine", "align": "alignment", "token_logprobs": "alignment"}

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncWeightUpdate",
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
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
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
    from lockstep.alignment import align as align
    from lockstep.alignment import token_logprobs as token_logprobs
    from lockstep.verl_engine import VerlEngine as VerlEngine
else:

    def __getattr__(name: str) -> object:
        if name not in _NEEDING_TORCH:
            raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
        return getattr(import_module(f"lockstep.{_NEEDING_TORCH[name]}"), name)
