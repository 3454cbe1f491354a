"""Measures what four LoRA adapters of rank 16, on every layer's matrices, cost the rollout job.

Neighbouring requests have different adapters, and none runs without. The job with them and the job
without take turns. It needs peft and transformers in this Python.
"""

import tempfile
from pathlib import Path
from typing import Any

import peft
import transformers
from harness.batch_job import Row, rows_of, run_job
from harness.models import checkpoint
from harness.programs import BENCH
from harness.report import report
from harness.rounds import medians, program_parser
from harness.workloads import JOBS

NAMES = ["a", "b", "c", "d"]


def save_adapters(model_folder: Path, folder: Path) -> list[str]:
    """Returns the flags that load them."""
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    for name in NAMES:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
        peft.get_peft_model(model, config).save_pretrained(str(folder / name))
    return ["--lora-modules", *(f"{name}={folder / name}" for name in NAMES)]


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/smollm2-135m")
    args = parser.parse_args()

    model = checkpoint(args.shape)
    rows = rows_of(JOBS["rollout"])
    adapted_rows = [row | {"lora": NAMES[i % len(NAMES)]} for i, row in enumerate(rows)]

    def run_seconds(rows: list[Row], *flags: str) -> float:
        return float(run_job(args.lockstep, rows, ["-m", model, *flags]).stats["run_seconds"])

    with tempfile.TemporaryDirectory() as folder:
        flags = save_adapters(model, Path(folder))
        times = medians(
            lambda: {"plain": run_seconds(rows), "adapted": run_seconds(adapted_rows, *flags)},
            args.rounds,
        )
    report({"Time with adapters over without": times["adapted"] / times["plain"]})


if __name__ == "__main__":
    main()
