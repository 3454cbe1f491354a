"""Compares the tokenizer with `tokenizers`: loading, memory and encoding on one thread.

It runs the tests' text_driver, so its times include a pipe and JSON, and overstate ours.
"""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.programs import BENCH, process_kilobytes
from harness.report import report
from harness.rounds import Figures, argument_parser, medians, seconds
from tokenizers import Tokenizer

ROOT = BENCH.parent


def measure(driver: subprocess.Popen[bytes], folder: Path, text: str, rounds: int) -> Figures:
    def ask(**request: object) -> Any:
        assert driver.stdin and driver.stdout
        driver.stdin.write(json.dumps(request).encode() + b"\n")
        driver.stdin.flush()
        return json.loads(driver.stdout.readline())["result"]

    def compare(task: str, ours: Callable[[], object], theirs: Callable[[], object]) -> Figures:
        times = medians(lambda: {"ours": seconds(ours), "theirs": seconds(theirs)}, rounds)
        ratio = times["theirs"] / times["ours"]
        return {f"{task}, ms": times["ours"] * 1e3, f"{task}, speed over the peer's": ratio}

    def load() -> None:
        ask(command="load", folder=str(folder))

    ask(command="load", folder=str(ROOT))  # No tokenizer is there: this waits for the start.
    before = process_kilobytes(driver.pid, "VmRSS")
    load()
    figures = {
        name: (process_kilobytes(driver.pid, field) - before) / 1024
        for name, field in (("MB kept", "VmRSS"), ("MB while loading", "VmHWM"))
    }
    file = str(folder / "tokenizer.json")
    reference = Tokenizer.from_file(file)
    figures |= compare("Loading", load, lambda: Tokenizer.from_file(file))
    return figures | compare(
        f"Encoding {len(text.encode()) / 1e6:.2f} MB",
        lambda: ask(command="encode", text=text, add_special=True),
        lambda: reference.encode(text).ids,
    )


def main() -> None:
    parser = argument_parser(__doc__, rounds=5)
    parser.add_argument("folder", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--driver", type=Path, default=ROOT / "build/bin/text_driver")
    args = parser.parse_args()
    text = (ROOT / "LICENSE").read_text() * 50
    with subprocess.Popen([args.driver], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        report(measure(driver, args.folder, text, args.rounds))


if __name__ == "__main__":
    main()
