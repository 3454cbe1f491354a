"""Shows whether a change has cost speed: `bench engine` in this build, over that in another.

The two take turns, and go first in turn. A figure is the median of the rounds' ratios.
"""

import itertools
from pathlib import Path

from comparison.contender import Match
from comparison.ours import Lockstep
from harness.programs import BENCH
from harness.report import report
from harness.rounds import Figures, medians, program_parser
from harness.workloads import JOBS, LONG_WORKLOADS


def main() -> None:
    parser = program_parser(__doc__, rounds=5)
    parser.add_argument("other", type=Path, help="the other build's program")
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/smollm2-135m")
    names = [*JOBS, "decode4096", *LONG_WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=["prefill", "decode1"])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    match = Match(args.shape, "bf16", args.threads)
    ours, other = Lockstep(match, args.lockstep), Lockstep(match, args.other)
    orders = itertools.cycle([(ours, other), (other, ours)])

    def one_round() -> Figures:
        order, ratios = next(orders), {}
        for workload in args.workloads:
            rates = {build: build.time_job(workload).value for build in order}
            ratios[workload] = rates[ours] / rates[other]
        return ratios

    report(medians(one_round, args.rounds))


if __name__ == "__main__":
    main()
