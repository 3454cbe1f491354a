"""Gives each request a seed, so that a group's samples differ and a run repeats.

verl sends a group as equal requests, with random ids, to replicas that it chooses by their load. So
the replicas number equal requests in one shared count, and a seed follows from that number. Which
request gets which number is chance, but the group as a whole always gets the same seeds.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ray

_KEPT_STEPS = 8  # Replicas take an update one after another, so several steps are in use at once.


class RequestCounter:
    """One actor for all replicas of a job."""

    def __init__(self) -> None:
        self._steps: dict[int | None, Counter[bytes]] = {}

    def count(self, step: int | None, request: bytes) -> int:
        """How many equal requests have come at this step, with this one."""
        if step not in self._steps:
            self._steps = dict([*self._steps.items(), (step, Counter())][-_KEPT_STEPS:])
        self._steps[step][request] += 1
        return self._steps[step][request]


def actor_name(part: str) -> str:
    """Jobs may share a namespace."""
    return f"lockstep_{part}_{ray.get_runtime_context().get_job_id()}"


def shared_counter() -> Any:
    options = {"name": actor_name("requests"), "get_if_exists": True, "num_cpus": 0}
    return ray.remote(RequestCounter).options(**options).remote()


def _hash(*values: object) -> bytes:
    return hashlib.blake2b(repr(values).encode(), digest_size=16).digest()


def describe_request(
    prompt_ids: Sequence[int], params: Mapping[str, Any], images: Sequence[Any], request_id: str
) -> bytes:
    """Equal for the samples of a group. A seed in `params` is thus one more input to theirs."""
    # With full_determinism, verl may name a request by its row, which then keeps its sample.
    row = request_id if re.fullmatch(r"det-\d+", request_id) else None
    pixels = [hashlib.blake2b(one.tobytes()).digest() for one in images if hasattr(one, "tobytes")]
    return _hash(prompt_ids, sorted(params.items()), pixels, row)


async def next_seed(counter: Any, job_seed: int, step: int | None, request: bytes) -> int:
    number = await counter.count.remote(step, request)
    return int.from_bytes(_hash(job_seed, step, request, number)[:8]) >> 1
