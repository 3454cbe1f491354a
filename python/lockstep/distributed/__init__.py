"""Process groups, under vLLM's names. See docs/reference/python.md."""

from lockstep.distributed.parallel_state import *  # noqa: F403
from lockstep.distributed.parallel_state import __all__ as __all__
