"""Measures what four LoRA adapters of rank 16, on every layer's matrices, cost the rollout job.

Neighbouring requests have different adapters, and none runs without. The job with them and the job
without take turns. It needs peft and transformers in this Python.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import peft
import transformers
from comparison.batch_job import rows_of, run_job
from comparison.models import checkpoint
from comparison.programs import BENCH
from comparison.workloads import JOBS

NAMES = ["a", "b", "c", "d"]


def save_adapters(model_folder: Path, folder: Path) -> list[str]:
    """Returns the flags that load them."""
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    for name in NAMES:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
        peft.get_peft_model(model, config).save_pretrained(str(folder / name))
    return ["--lora-modules", *(f"{name}={folder / name}" for name in NAMES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", type=Path, default=BENCH.parent / "build/bin/lockstep")
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/smollm2-135m")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    model = checkpoint(args.shape)
    rows = rows_of(JOBS["rollout"])
    adapted_rows = [row | {"lora": NAMES[i % len(NAMES)]} for i, row in enumerate(rows)]
    plain, adapted = [], []
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-m", model, *save_adapters(model, Path(folder))]
        for _ in range(args.rounds):
            plain.append(run_job(args.lockstep, rows, ["-m", model]).stats["run_seconds"])
            adapted.append(run_job(args.lockstep, adapted_rows, flags).stats["run_seconds"])
            print(f"{plain[-1]:.2f} s without adapters, {adapted[-1]:.2f} s with them")
    print(f"the median job takes {median(adapted) / median(plain):.2f} times as long with adapters")


if __name__ == "__main__":
    main()
