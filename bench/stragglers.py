"""Measures what moving samples gains when all the long ones begin on one of two replicas.

Long and short groups take turns in the input, so the first replica gets all the long ones. Each
replica has one thread. A sample may end at any token, so the engine does not know the lengths.
It fails unless samples have moved and the outputs are the same bytes.
"""

import random
import sys
from pathlib import Path

from harness.batch_job import rows_of, run_job
from harness.programs import BENCH
from harness.report import report
from harness.rounds import Figures, medians, positive, program_parser
from harness.workloads import Job

SAMPLES = 64
PROMPT_TOKENS = 64
SHORT_TOKENS = 8


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/smollm2-135m")
    parser.add_argument("--groups", type=int, choices=[1, 2, 4, 8], default=8, help="of each kind")
    parser.add_argument("--tokens", type=positive, default=256, help="of a long sample")
    args = parser.parse_args()

    random.seed(0)
    jobs = [Job(1, PROMPT_TOKENS, SAMPLES // args.groups, n) for n in (args.tokens, SHORT_TOKENS)]
    rows = [row for job in jobs * args.groups for row in rows_of(job, ignore_eos=False, logprobs=0)]
    flags = ["-m", args.shape, "--load-format", "dummy", "--dp", 2, "--threads", 1, "--seed", 0]

    def one_round() -> Figures:
        off = run_job(args.lockstep, rows, [*flags, "--no-move-samples"])
        on = run_job(args.lockstep, rows, flags)
        if on.output != off.output:
            sys.exit("moving has changed the output")
        if on.stats["moved_samples"] == 0:
            sys.exit("no sample has moved")
        return {
            "Time without moving over the time with it": (
                off.stats["run_seconds"] / on.stats["run_seconds"]
            ),
            "Samples that moved": on.stats["moved_samples"],
            "Tokens computed with moving over those without": (
                on.stats["computed_tokens"] / off.stats["computed_tokens"]
            ),
        }

    report(medians(one_round, args.rounds))


if __name__ == "__main__":
    main()
