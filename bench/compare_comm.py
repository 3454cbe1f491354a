"""Compares `lockstep bench comm` with Open MPI and torch's Gloo, and prints Markdown tables.

All take turns, with two ranks on this host. A time is the median of the rounds. It needs Debian's
openmpi-bin and libopenmpi-dev, a build folder from `scripts/test`, and torch in this Python.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from harness.programs import BENCH, output_of
from harness.report import report, table
from harness.rounds import argument_parser, medians

SIZES = [4096 << 2 * step for step in range(7)]
COLLECTIVES = ["all_reduce", "all_gather"]
PEERS = ["Open MPI", "torch Gloo"]
MPIRUN = ["mpirun", "--allow-run-as-root", "-np", "2", "--mca", "oob_tcp_if_include", "lo"]

# By contender, collective and size: microseconds.
Times = dict[tuple[str, str, int], float]


def commands(build: Path, folder: Path) -> dict[str, list[str]]:
    targets = ["--target", "lockstep_program", "mpi_collectives"]
    subprocess.run(["cmake", "--build", str(build), *targets], check=True, stdout=sys.stderr)
    lockstep, mpi_program = build / "bin/lockstep", build / "bin/mpi_collectives"
    sizes = [str(size) for size in SIZES]
    shared_memory = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    torch_program = [sys.executable, str(BENCH / "torch_collectives.py"), str(folder / "store")]
    return {
        "Lockstep": [str(lockstep), "bench", "comm", "--json", "--bytes", ",".join(sizes)],
        "Open MPI": [*MPIRUN, *shared_memory, str(mpi_program), *sizes],
        # Its helper threads would starve on one core.
        "torch Gloo": [*MPIRUN, "--bind-to", "none", *torch_program, *sizes],
    }


def one_round(contenders: dict[str, list[str]], store: Path) -> Times:
    store.unlink(missing_ok=True)
    times = {}
    for name, command in contenders.items():
        output = output_of(command, {"GLOO_SOCKET_IFNAME": "lo"})
        for row in json.loads(output[output.index("{") :])["results"]:
            for collective in COLLECTIVES:
                times[name, collective, row["bytes"]] = row[f"{collective}_us"]
    return times


def print_tables(times: Times) -> None:
    cases = list(itertools.product(COLLECTIVES, SIZES))
    names = ["Lockstep", *PEERS]
    rows = [[op, size >> 10, *(times[name, op, size] for name in names)] for op, size in cases]
    print(table(["Collective", "KiB", *(f"{name}, us" for name in names)], rows), end="\n\n")
    figures = {}
    for peer in PEERS:
        ratios = [times[peer, *case] / times["Lockstep", *case] for case in cases]
        figures[f"Speed over {peer}'s, geometric mean"] = geometric_mean(ratios)
        figures[f"Speed over {peer}'s, least"] = min(ratios)
    report(figures)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        contenders = commands(args.build, Path(folder))
        print_tables(medians(lambda: one_round(contenders, Path(folder, "store")), args.rounds))


if __name__ == "__main__":
    main()
