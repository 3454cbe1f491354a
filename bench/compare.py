"""Compares `lockstep bench engine` with llama.cpp, and prints a Markdown table.

Both take turns on each workload, with the same threads and a random BF16 model of the same shape.
A rate is the median of the rounds; llama.cpp is given its best setting for each workload.
Lockstep's times include sampling, and llama.cpp's do not.
"""

import argparse
import ctypes
import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from random_gguf import cached_gguf

ROOT = Path(__file__).resolve().parents[1]
SHAPES = ROOT / "bench/shapes"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep/bench"

LAYOUTS = {"tp1": (1, 1), "tp2": (2, 1), "dp2": (1, 2)}  # (TP, DP)
PEER_SETTINGS = ["-fa on", "-fa off"]


@dataclass(frozen=True)
class PeerWorkload:
    """One of our workloads in the terms of llama-batched-bench."""

    prompt_tokens: int
    decode_steps: int
    streams: int
    rate: Callable[[float, float], float]  # From the seconds of prefill and of decoding.
    flags: tuple[str, ...] = ()


def decode(streams: int) -> PeerWorkload:
    return PeerWorkload(128, 128, streams, lambda _, decoding: streams * 128 / decoding)


# A job's first new token comes from the prefill, which leaves 127 steps.
WORKLOADS = {
    "prefill": PeerWorkload(512, 1, 1, lambda prefill, _: 512 / prefill),
    "decode1": decode(1),
    "decode8": decode(8),
    "decode64": decode(64),
    "rollout": PeerWorkload(128, 127, 64, lambda prefill, decoding: 8192 / (prefill + decoding)),
    # The tool can share only one prompt. So this counts eight prefills, and then lets all 64
    # streams decode behind a single prompt, which is less work than ours.
    "group": PeerWorkload(
        512, 127, 64, lambda prefill, decoding: 8192 / (8 * prefill + decoding), ("-pps", "-kvu")
    ),
}


def output_of(command: list[Any]) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{shlex.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def check_peer_is_native(peer: Path) -> str:
    """Its CPU features. A build for a generic CPU is many times slower, and no fair peer."""
    library = peer.resolve().parent / "libllama.so"
    if not library.exists():
        return f"CPU features unchecked, since {library.name} is not beside the program"
    describe = ctypes.CDLL(str(library)).llama_print_system_info
    describe.restype = ctypes.c_char_p
    features = str(describe().decode())
    cpu_flags = Path("/proc/cpuinfo").read_text().split()
    for feature in ("avx2", "avx512_bf16"):
        if feature in cpu_flags and f"{feature.upper()} = 1" not in features:
            sys.exit(f"{peer} does not use this CPU's {feature}; build it with GGML_NATIVE=ON")
    return features.replace(" = 1", "").replace(" |", "").strip()


def run_peer(args: argparse.Namespace, shape: str, workload: str, setting: str) -> float:
    work = WORKLOADS[workload]
    tokens = work.prompt_tokens + work.decode_steps
    shared = work.prompt_tokens * (work.streams - 1) if "-pps" in work.flags else 0
    command = [args.peer, "-m", cached_gguf(SHAPES / shape, CACHE), "--offline"]
    command += ["-t", args.threads, "-tb", args.threads, "-c", tokens * work.streams - shared]
    command += ["-npp", work.prompt_tokens, "-ntg", work.decode_steps, "-npl", work.streams]
    command += ["--output-format", "jsonl", *work.flags, *shlex.split(setting)]
    (result,) = (json.loads(line) for line in output_of(command).splitlines() if "t_pp" in line)
    return work.rate(result["t_pp"], result["t_tg"])


def run_lockstep(args: argparse.Namespace, shape: str, workload: str, layout: str) -> Any:
    tp, dp = LAYOUTS[layout]
    command = [args.lockstep, "bench", "engine", "--json", "--workloads", workload, "--repeats", 1]
    command += ["-m", SHAPES / shape, "--load-format", "dummy", "--tp", tp, "--dp", dp]
    return json.loads(output_of([*command, "--threads", args.threads // (tp * dp)]))


def memory_ratio(report: Any) -> float:
    needed = report["weight_bytes"] + report["peak_kv_bytes"] + 100e6
    return float(report["peak_resident_bytes"] / needed)


def compare(args: argparse.Namespace, shape: str, workload: str) -> list[str]:
    """The cells of one row of the table."""
    rates, memory = defaultdict(list), []
    for turn in range(1, args.rounds + 1):
        for setting in args.peer_settings:
            rates[setting].append(run_peer(args, shape, workload, setting))
        for layout in args.layouts:
            report = run_lockstep(args, shape, workload, layout)
            rates[layout].append(report["workloads"][workload]["tokens_per_second"])
            memory.append(memory_ratio(report))
        latest = ", ".join(f"{name}: {runs[-1]:.0f}" for name, runs in rates.items())
        print(f"{shape} {workload} {turn}/{args.rounds}: {latest}", file=sys.stderr)

    medians = {name: median(runs) for name, runs in rates.items()}
    best = max(args.peer_settings, key=lambda setting: medians[setting])
    ours = [f"{medians[name]:.1f} ({medians[name] / medians[best]:.2f}x)" for name in args.layouts]
    return [shape, workload, f"{medians[best]:.1f}", f"`{best}`", *ours, f"{max(memory):.2f}"]


def parse_arguments() -> argparse.Namespace:
    shapes = sorted(folder.name for folder in SHAPES.iterdir())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the path of llama-batched-bench")
    parser.add_argument("--lockstep", type=Path, default=ROOT / "build/bin/lockstep")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--threads", type=int, default=2, help="in all, shared among the ranks")
    parser.add_argument("--rounds", type=int, default=3, help="a claim needs at least 3")
    parser.add_argument(
        "--peer-setting",
        dest="peer_settings",
        action="append",
        metavar="FLAGS",
        help=f"may be repeated; by default {PEER_SETTINGS}",
    )
    args = parser.parse_args()
    args.peer_settings = args.peer_settings or PEER_SETTINGS
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if any(args.threads % (LAYOUTS[name][0] * LAYOUTS[name][1]) for name in args.layouts):
        parser.error("--threads must divide evenly among the ranks of each layout")
    return args


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    args = parse_arguments()
    print(f"Tokens/s on {args.threads} threads, medians of {args.rounds}.")
    print("Memory is Lockstep's highest peak over (weights + KV in use + 100 MB).")
    print(f"llama.cpp: {check_peer_is_native(args.peer)}.\n")
    header = ["Shape", "Workload", "llama.cpp", "Its setting", *args.layouts, "Memory"]
    print_row(header)
    print_row(["---"] * len(header))
    for shape in args.shapes:
        for workload in args.workloads:
            print_row(compare(args, shape, workload))


if __name__ == "__main__":
    main()
