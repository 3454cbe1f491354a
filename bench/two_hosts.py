"""The `rollout` job on two hosts with a slow link, as two replicas, two stages and two halves.

The hosts are network namespaces, each with half of the CPUs, and tc limits their link. It needs
what the tests of several hosts need, so run it in the tests' environment.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from harness.programs import BENCH, output_of, running
from harness.report import report
from harness.rounds import Figures, medians, program_parser

sys.path.insert(0, str(BENCH.parent / "tests"))
from support.hosts import two_hosts


def rollout_rate(hosts: Any, lockstep: Path, shape: Path, axis: str) -> float:
    """Tokens per second, with the processes started as srun would start them."""
    cpus = sorted(os.sched_getaffinity(0))
    share = len(cpus) // 2
    job = [lockstep, "bench", "engine", "-m", shape, "--load-format", "dummy", f"--{axis}", 2]
    job += ["--workloads", "rollout", "--repeats", 1, "--json", "--external-launcher"]

    def launch(rank: int) -> tuple[list[str], dict[str, str]]:
        own = ",".join(map(str, cpus[rank * share : (rank + 1) * share]))
        env = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "2", "SLURM_PROCID": str(rank)}
        env |= {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
        return hosts[rank].command("taskset", "-c", own, *job), env

    with running(*launch(1)):
        results = json.loads(output_of(*launch(0)))
    return float(results["workloads"]["rollout"]["tokens_per_second"])


def main() -> None:
    parser = program_parser(__doc__)
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/smollm2-135m")
    parser.add_argument("--rate", default="1gbit", help="of the link each way, in tc's units")
    parser.add_argument("--beside-dp", nargs="+", choices=["pp", "tp"], default=["pp", "tp"])
    args = parser.parse_args()

    with two_hosts() as hosts:
        for host in hosts:
            host.limit_link(args.rate)

        def one_round() -> Figures:
            axes = ["dp", *args.beside_dp]
            rates = {axis: rollout_rate(hosts, args.lockstep, args.shape, axis) for axis in axes}
            figures = {f"{axis.upper()} 2, tokens/s": rates[axis] for axis in axes}
            ratios = {f"{axis.upper()} 2 over DP 2": rates[axis] / rates["dp"] for axis in axes[1:]}
            return figures | ratios

        report(medians(one_round, args.rounds))


if __name__ == "__main__":
    main()
