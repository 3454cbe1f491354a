"""Says what holds of the CUDA platform on this machine's GPU. See docs/reference/gpu-check.md."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu_check import pack
from gpu_check.runner import FAILED, HOLDS, ROOT, Result, run_checks
from gpu_check.stages import STAGES, Setting

# The table must still fit where only the end of the output is kept.
SHOWN_LINES, SHOWN_WIDTH = 6, 160


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (all)")
    add("--logs", type=Path, help="a folder for the logs (gpu-check in the build folder)")
    add("--seconds", type=float, default=570, help="for all the stages together (570)")
    add("--platform", default="cuda", help="another than cuda rehearses a small form, with no GPU")
    add("--build", type=Path, help="a finished build to use as it is")
    add(
        "--work", type=Path, default=ROOT / "build-gpu", help="where to build or unpack (build-gpu)"
    )
    add("--pack", action="store_true", help="make the pack, and check nothing")
    add("--pack-folder", type=Path, default=pack.DEFAULT_FOLDER, help="where it is (build-pack)")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; these are known: {', '.join(STAGES)}")
    if args.pack and (args.stages or not args.build):
        parser.error("--pack goes alone, or with --build and perhaps --pack-folder")
    return args


def visible_gpus() -> list[str]:
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = listed.stdout.splitlines()
    chosen = os.getenv("CUDA_VISIBLE_DEVICES")
    return gpus if chosen is None else gpus[: len(list(filter(None, chosen.split(","))))]


def make_setting(args: argparse.Namespace, devices: int) -> Setting:
    has_pack = (args.pack_folder / pack.ARCHIVE).exists()
    # CMake cannot use one folder for both.
    build = args.build or args.work / ("from-pack" if has_pack else "from-sources")
    return Setting(
        platform=args.platform,
        devices=devices,
        build=build.resolve(),
        is_built=args.build is not None,
        pack=args.pack_folder if has_pack else None,
    )


def run_stage(name: str, setting: Setting, limit: float, logs: Path) -> list[Result]:
    print(f"{name}: {limit:.0f} s at most", flush=True)
    try:
        results = run_checks(STAGES[name].checks(setting), setting.environment(), limit)
    except (OSError, subprocess.CalledProcessError) as error:
        results = [Result("its preparation", FAILED, output=str(error))]
    sections = [f"===== {result.name}: {result.verdict}\n{result.output}\n" for result in results]
    (logs / f"{name}.log").write_text("".join(sections))
    for result in results:
        lines = result.output.splitlines()[1:]
        if not STAGES[name].shows_output:
            lines = [] if result.verdict == HOLDS else lines[-SHOWN_LINES:]
        print("".join(f"  | {line[:SHOWN_WIDTH]}\n" for line in lines), end="", flush=True)
    return results


def table_row(stage: str, result: Result) -> str:
    cause = "" if result.verdict == HOLDS else result.last_line[:70]
    row = f"{stage:<12}{result.name:<36}{result.verdict:<10}{result.seconds:4.0f} s  {cause}"
    return row.rstrip() + "\n"


def main() -> int:
    args = parse_arguments()
    if args.pack:
        pack.make_pack(args.build.resolve(), args.pack_folder)
        return 0
    is_rehearsal = args.platform != "cuda"
    gpus = [] if is_rehearsal else visible_gpus()
    if not gpus and not is_rehearsal:
        print(
            "gpu-check: nvidia-smi shows no GPU here, so nothing was checked. "
            "--platform cuda-emulator rehearses without one",
            file=sys.stderr,
        )
        return 2
    setting = make_setting(args, max(len(gpus), 1))
    logs = args.logs or setting.build / "gpu-check"
    logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the checks are ended too.

    title = f"{len(gpus)} x {gpus[0]}" if gpus else f"A rehearsal on {args.platform}, with no GPU"
    table, holds = f"{title}\n", True
    chosen = {*(args.stages or STAGES), *([] if setting.program.exists() else ["build"])}
    names = [name for name in STAGES if name in chosen]
    deadline = time.monotonic() + args.seconds
    for index, name in enumerate(names):
        # What a stage leaves over goes to the later ones.
        share = STAGES[name].weight / sum(STAGES[later].weight for later in names[index:])
        results = run_stage(name, setting, share * max(deadline - time.monotonic(), 0), logs)
        table += "".join(table_row(name, result) for result in results)
        holds &= all(result.verdict == HOLDS for result in results)
        (logs / "summary.txt").write_text(table)
    print(f"\n{table}{'All of this holds' if holds else 'NOT all of this holds'}; logs: {logs}")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
