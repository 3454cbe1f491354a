"""Compares `lockstep bench comm` with Open MPI and torch's Gloo, and prints Markdown tables.

All take turns, with two ranks on this host. A time is the median of the rounds. It needs Debian's
openmpi-bin and libopenmpi-dev, a build folder from `scripts/test`, and torch in this Python.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).resolve().parents[1]
SIZES = [4096 << 2 * step for step in range(7)]
COLLECTIVES = ["all_reduce", "all_gather"]
PEERS = ["Open MPI", "torch Gloo"]
MPIRUN = ["mpirun", "--allow-run-as-root", "-np", "2", "--mca", "oob_tcp_if_include", "lo"]

# By contender, collective and size: the microseconds of each round.
Times = dict[tuple[str, str, int], list[float]]


def commands(build: Path, folder: Path) -> dict[str, list[str]]:
    targets = ["--target", "lockstep_program", "mpi_collectives"]
    subprocess.run(["cmake", "--build", str(build), *targets], check=True, stdout=sys.stderr)
    lockstep, mpi_program = build / "bin/lockstep", build / "bin/mpi_collectives"
    sizes = [str(size) for size in SIZES]
    shared_memory = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    torch_program = [
        sys.executable,
        str(ROOT / "bench/torch_collectives.py"),
        str(folder / "store"),
    ]
    return {
        "Lockstep": [str(lockstep), "bench", "comm", "--json", "--bytes", ",".join(sizes)],
        "Open MPI": [*MPIRUN, *shared_memory, str(mpi_program), *sizes],
        # Its helper threads would starve on one core.
        "torch Gloo": [*MPIRUN, "--bind-to", "none", *torch_program, *sizes],
    }


def measure(build: Path, rounds: int) -> Times:
    times: Times = defaultdict(list)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        contenders = commands(build, Path(folder))
        for _ in range(rounds):
            Path(folder, "store").unlink(missing_ok=True)
            for name, command in contenders.items():
                output = subprocess.check_output(command, env=env, text=True)
                for row in json.loads(output[output.index("{") :])["results"]:
                    for collective in COLLECTIVES:
                        times[name, collective, row["bytes"]].append(row[f"{collective}_us"])
    return times


def report(times: Times) -> None:
    ratios: dict[str, list[float]] = defaultdict(list)
    print("| Collective | KiB | Lockstep, us | " + " | ".join(f"{p}, us" for p in PEERS) + " |")
    print("|---|--:|--:|--:|--:|")
    for collective in COLLECTIVES:
        for size in SIZES:
            ours = median(times["Lockstep", collective, size])
            cells = [collective, str(size >> 10), f"{ours:.2f}"]
            for peer in PEERS:
                theirs = median(times[peer, collective, size])
                ratios[peer].append(theirs / ours)
                cells.append(f"{theirs:.2f} ({theirs / ours:.2f}x)")
            print("| " + " | ".join(cells) + " |")
    print()
    for peer, values in ratios.items():
        print(
            f"{peer}: {geometric_mean(values):.2f}x as a geometric mean, {min(values):.2f}x least"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    report(measure(arguments.build, arguments.rounds))


if __name__ == "__main__":
    main()
