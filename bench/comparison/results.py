"""Raw results, and their JSON file."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from comparison.contender import Measurement


@dataclass(frozen=True)
class Side:
    name: str
    version: str
    setting: str
    runs: list[float]
    memory: float | None
    roofline_share: float | None = None

    @classmethod
    def of(cls, name: str, runs: list[Measurement]) -> "Side":
        memory = max((run.memory for run in runs if run.memory is not None), default=None)
        shares = [run.roofline_share for run in runs if run.roofline_share is not None]
        values, share = [run.value for run in runs], median(shares) if shares else None
        return cls(name, runs[-1].version, runs[-1].setting, values, memory, share)

    @property
    def median(self) -> float:
        return median(self.runs)


@dataclass(frozen=True)
class Result:
    """Two contenders that took turns. Each result holds both, so no ratio spans two runs."""

    shape: str
    variant: str
    workload: str
    ours: Side
    baseline: Side
    machine: str
    scale: float = 1

    @property
    def title(self) -> str:
        return (
            self.workload if self.scale == 1 else f"{self.workload} at {self.scale:g} of its size"
        )

    @property
    def key(self) -> tuple[str, ...]:
        return (self.shape, self.variant, self.title, self.ours.name, self.baseline.name)

    @property
    def ratio(self) -> float:
        return self.ours.median / self.baseline.median


def merge(old: list[Result], new: list[Result]) -> list[Result]:
    return list({result.key: result for result in [*old, *new]}.values())


def save(results: list[Result], path: Path) -> None:
    rows = ",\n".join(json.dumps(asdict(result)) for result in results)
    path.write_text(f"[\n{rows}\n]\n")


def load(path: Path) -> list[Result]:
    try:
        rows = json.loads(path.read_text())
        return [
            Result(**row | {"ours": Side(**row["ours"]), "baseline": Side(**row["baseline"])})
            for row in rows
        ]
    except (OSError, ValueError, TypeError, KeyError) as error:
        sys.exit(f"cannot read results from {path}: {error!r}")
