"""Compares the tokenizer with `tokenizers`: loading, memory and encoding on one thread.

It runs the tests' text_driver, so its times include a pipe and JSON, and overstate ours.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

ROOT = Path(__file__).resolve().parents[1]


def best_seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def megabytes(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(driver: subprocess.Popen[bytes], folder: Path, text: str) -> None:
    def ask(**request: object) -> Any:
        assert driver.stdin and driver.stdout
        driver.stdin.write(json.dumps(request).encode() + b"\n")
        driver.stdin.flush()
        return json.loads(driver.stdout.readline())["result"]

    def compare(task: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
        our_time, their_time = best_seconds(ours), best_seconds(theirs)
        print(f"{task}: {our_time * 1000:.0f} ms, {their_time / our_time:.1f}x as fast")

    ask(command="load", folder=str(ROOT))  # No tokenizer is there: this waits for the start.
    before = megabytes(driver.pid, "VmRSS")
    ask(command="load", folder=str(folder))
    kept, peak = (megabytes(driver.pid, field) - before for field in ("VmRSS", "VmHWM"))
    print(f"memory: {kept:.1f} MB kept, {peak:.1f} MB while loading")

    file = str(folder / "tokenizer.json")
    reference = Tokenizer.from_file(file)
    compare(
        "load", lambda: ask(command="load", folder=str(folder)), lambda: Tokenizer.from_file(file)
    )
    compare(
        f"encode {len(text.encode()) / 1e6:.2f} MB",
        lambda: ask(command="encode", text=text, add_special=True),
        lambda: reference.encode(text).ids,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--driver", type=Path, default=ROOT / "build/bin/text_driver")
    args = parser.parse_args()
    text = (ROOT / "LICENSE").read_text() * 50
    with subprocess.Popen([args.driver], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        measure(driver, args.folder, text)


if __name__ == "__main__":
    main()
