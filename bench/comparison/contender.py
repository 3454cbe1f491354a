"""What takes a turn in a comparison."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from harness.workloads import Workload

# avx2 is BF16 on the AVX2 kernels of both sides.
VARIANTS = {"bf16": "BF16", "int8": "int8", "avx2": "BF16, AVX2"}


@dataclass(frozen=True)
class Match:
    """What all contenders have in common."""

    shape: Path
    variant: str
    threads: int
    scale: float = 1  # The share of each length that the workloads keep.
    workloads: dict[str, Workload] = field(default_factory=dict)  # At that scale, for the peers.


@dataclass(frozen=True)
class Measurement:
    value: float  # Tokens per second, or the seconds of a start.
    version: str
    setting: str = ""
    memory: float | None = None  # The peak over (weights + KV in use + 100 MB).
    roofline_share: float | None = None  # Of the whole job.


class Contender(Protocol):
    name: str

    def takes(self, workload: str) -> bool: ...

    def prepare(self, workloads: list[str]) -> None:
        """Makes the models that these workloads need, and loads any that stay loaded."""

    def measure(self, workload: str) -> Measurement: ...
