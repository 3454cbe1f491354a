"""A distributed LLM inference engine that gives the same bits on every layout."""

from lockstep._core import (
    CommError,
    EngineError,
    Error,
    InvalidArgument,
    ModelError,
    NotServing,
    __version__,
)

__all__ = [
    "CommError",
    "EngineError",
    "Error",
    "InvalidArgument",
    "ModelError",
    "NotServing",
    "__version__",
]
