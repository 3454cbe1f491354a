"""Measures how time and memory grow with a job, and what scheduling and sampling take of a step.

Each figure is the median of the rounds. It prints a Markdown table.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.batch_job import rows_of, run_job
from harness.data_sets import FORMATS, peak_megabytes
from harness.programs import BENCH
from harness.report import report
from harness.rounds import Figures, medians, program_parser
from harness.workloads import Job

SMOLLM2 = ["-m", BENCH / "shapes/smollm2-135m", "--load-format", "dummy"]
QWEN = ["-m", BENCH / "shapes/qwen2.5-0.5b", "--load-format", "dummy"]
SMOLLM2_KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 2


def many_requests(program: Path) -> Figures:
    flags = [*SMOLLM2, "--max-num-seqs", 64]
    few, many = (run_job(program, rows_of(Job(n, 16, 1, 8)), flags).stats for n in (128, 1280))
    return {
        "Time of 1,280 requests over 128's": many["run_seconds"] / few["run_seconds"],
        "Their peak memory over 128's": many["peak_resident_bytes"] / few["peak_resident_bytes"],
    }


def many_rows(program: Path) -> Figures:
    """The model is next to nothing and samples no token, so that the files are what counts."""
    figures = {}
    for name in FORMATS:
        few, many = (peak_megabytes(program, name, rows) for rows in (100_000, 1_000_000))
        figures[f"Peak MB for 100,000 rows, {name}"] = few
        figures[f"Peak memory for 1,000,000 rows over that, {name}"] = many / few
    return figures


def long_prompt(program: Path) -> Figures:
    def megabytes_beside_kv(tokens: int) -> Any:
        """It fills the model's context, so it is scored and not continued."""
        stats = run_job(program, rows_of(Job(1, tokens, 1, 0), prompt_logprobs=0), SMOLLM2).stats
        kv_bytes = stats["peak_kv_tokens"] * SMOLLM2_KV_BYTES_PER_TOKEN
        return (stats["peak_resident_bytes"] - kv_bytes) / 1e6

    growth = megabytes_beside_kv(8192) - megabytes_beside_kv(1024)
    return {"MB besides KV that a prompt of 8,192 tokens needs more than one of 1,024": growth}


def sliding_window(program: Path) -> Figures:
    """SmolLM2's shape as a Mistral, whose every layer has the window."""

    def megabytes(tokens: int, window: int | None) -> Any:
        overrides = {"architectures": None, "model_type": "mistral", "sliding_window": window}
        flags = [*SMOLLM2, "--hf-overrides", json.dumps(overrides)]
        return (
            run_job(program, rows_of(Job(1, tokens, 1, 16)), flags).stats["peak_resident_bytes"]
            / 1e6
        )

    return {
        f"MB that 8,000 tokens need more than 2,000, {name}": megabytes(8000, window)
        - megabytes(2000, window)
        for name, window in (("with a window of 512", 512), ("with no window", None))
    }


def scheduling(program: Path) -> Figures:
    """The default model has a tokenizer, so text is made too. One step takes all the prompts."""
    flags = ["--max-num-seqs", 1024, "--max-num-batched-tokens", 4096]
    job = run_job(program, rows_of(Job(1024, 4, 1, 12)), flags, traces=True)
    outside = 1 - job.share_of_decoding()
    return {"% of a step of 1,024 requests that is outside the ops": 100 * outside}


def sampling(program: Path) -> Figures:
    """Random weights give logits of deviation 1, which the temperature then flattens or peaks."""
    figures = {}
    for name, temperature in (("flat", 1.0), ("peaked", 0.1)):
        rows = rows_of(Job(64, 8, 1, 16), temperature=temperature, logprobs=5)
        share = run_job(program, rows, QWEN, traces=True).share_of_decoding("sample")
        figures[f"% of a 64-stream step that sampling takes, {name}"] = 100 * share
    return figures


CHECKS: dict[str, Callable[[Path], Figures]] = {
    check.__name__: check
    for check in (many_requests, many_rows, long_prompt, sliding_window, scheduling, sampling)
}


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    args = parser.parse_args()

    def one_round() -> Figures:
        figures: Figures = {}
        for check in args.checks:
            figures |= CHECKS[check](args.lockstep)
        return figures

    report(medians(one_round, args.rounds))


if __name__ == "__main__":
    main()
