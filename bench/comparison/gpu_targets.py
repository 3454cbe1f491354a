"""What the CUDA platform has to reach, and a figure beside its target."""

from dataclasses import dataclass

# Lockstep's rate over the baseline's.
OVER_BASELINE = {"rollout": 1.0, "group": 1.0, "prefill8192": 0.85}
OVER_TORCH_PLUGIN = 8.0
# Of one stream, on this shape. A smaller model's step is bound by its launches.
BANDWIDTH_SHARE = {"qwen3-8b": 0.75}
UPDATE_IN_COPIES = 3.0
FREED_BY_SLEEP = 0.95


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None  # None if it was not measured.
    target: float | None
    detail: str
    is_upper_bound: bool = False
    has_failed: bool = False

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        if self.target is None:
            return ""
        is_met = self.value <= self.target if self.is_upper_bound else self.value >= self.target
        return "met" if is_met else "missed"

    @property
    def falls_short(self) -> bool:
        return self.target is not None and self.verdict != "met"

    def __str__(self) -> str:
        value = "-" if self.value is None else f"{self.value:.2f}"
        sign = "<=" if self.is_upper_bound else ">="
        target = "" if self.target is None else f"{sign} {self.target:.2f}"
        return f"{self.name:<44}{value:>6}  {target:<8} {self.verdict:<13}{self.detail}"
