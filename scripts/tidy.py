"""Runs clang-tidy on the given source files, and on the project's headers that they include.

clang-tidy spends nine tenths of its time walking the standard and third-party headers. So a folder
whose whole input has passed before is skipped, and the other folders of a module are checked as one
translation unit, which walks those headers once.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLANG = "clang++-19"
TIDY = "clang-tidy-19"


@dataclass(frozen=True)
class Unit:
    """Source files that are compiled as one."""

    flags: tuple[str, ...]
    files: tuple[Path, ...]

    def arguments(self) -> list[str]:
        """The compiler's arguments, without the last file, which is the main one."""
        included = [word for file in self.files[:-1] for word in ("-include", str(file))]
        # The compiler's own warnings are the build's concern. Kernels are read as plain C++.
        return [*self.flags, "-w", "-xc++", *included]


def unity_members(file: Path) -> list[Path]:
    """The source files that CMake compiles as this one, if it is of a unity build."""
    names = re.findall(r'#include "(.*)"', file.read_text()) if file.parent.name == "Unity" else []
    return [Path(name).resolve() for name in names]


def compile_flags(build: Path) -> dict[Path, tuple[str, ...]]:
    """Also of the projects that are built inside that folder, as the torch plugin is."""
    flags = {}
    databases = [build / "compile_commands.json", *build.glob("*/compile_commands.json")]
    for entry in (entry for path in databases for entry in json.loads(path.read_text())):
        words = shlex.split(entry["command"])
        file, own = Path(entry["file"]).resolve(), tuple(words[1 : words.index("-o")])
        flags[file] = own
        for member in unity_members(file):
            flags.setdefault(member, own)
    return flags


def module_of(file: Path) -> Path:
    """Such as src/comm, plugins/cuda or tests/engine."""
    return next((path for path in file.parents if path.parent.parent == ROOT), file.parent)


def joined(units: Iterable[Unit], place: Callable[[Path], Path]) -> list[Unit]:
    """One unit for each place and set of flags, largest first so that no long one starts last."""
    groups: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
    for unit in units:
        groups[place(unit.files[0]), unit.flags] += unit.files
    wholes = [Unit(flags, tuple(files)) for (_, flags), files in groups.items()]
    return sorted(wholes, key=lambda unit: -len(unit.files))


def input_digest(unit: Unit, version: bytes) -> str:
    """Covers all that can change a verdict, comments and macros too, but not where ROOT is."""
    preprocess = [CLANG, "-E", "-frewrite-includes", *unit.arguments(), str(unit.files[-1])]
    parts = [
        version,
        subprocess.check_output([TIDY, "--dump-config", str(unit.files[-1]), "--"]),
        Path(__file__).read_bytes(),
        shlex.join(unit.arguments()).encode(),
        *(file.read_bytes() for file in unit.files),
        subprocess.run(preprocess, capture_output=True).stdout,
    ]
    return hashlib.sha256(b"\0".join(parts).replace(bytes(ROOT), b"")).hexdigest()


def findings(unit: Unit) -> str:
    # Including source files is our doing here, and no fault of theirs.
    own_doing = ["--checks=-bugprone-suspicious-include"] if len(unit.files) > 1 else []
    command = [TIDY, "--quiet", *own_doing, str(unit.files[-1]), "--", *unit.arguments()]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return ""
    # The build lets files of different folders each have a private name of their own.
    clash = re.search(r".*\[clang-diagnostic-error]", result.stdout)
    if clash and len(unit.files) > 1:
        print(f"these files are checked apart, which is slower: {clash[0]}", file=sys.stderr)
        middle = len(unit.files) // 2
        halves = unit.files[:middle], unit.files[middle:]
        return "".join(findings(replace(unit, files=half)) for half in halves)
    return result.stdout or f"{TIDY} failed on {unit.files[-1]}:\n{result.stderr}"


def check(folders: list[Unit], cache: Path, pool: ThreadPoolExecutor) -> bool:
    version = subprocess.check_output([TIDY, "--version"])
    stamps = pool.map(lambda unit: cache / input_digest(unit, version), folders)
    stale = {unit: stamp for unit, stamp in zip(folders, stamps, strict=True) if not stamp.exists()}

    def passes(module: Unit) -> bool:
        if found := findings(module):
            print(found, flush=True)
            return False
        for folder, stamp in stale.items():
            if folder.files[0] in module.files:
                stamp.touch()
        return True

    verdicts = list(pool.map(passes, joined(stale, module_of)))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--cache", type=Path, required=True, help="records what has passed")
    args = parser.parse_args()

    flags = compile_flags(args.build)
    files = [file.resolve() for file in args.files if file.suffix != ".h"]
    if unbuilt := [str(file) for file in files if file not in flags]:
        print(f"no target builds {', '.join(unbuilt)}, so it cannot be checked")
        return 1
    args.cache.mkdir(parents=True, exist_ok=True)
    folders = joined((Unit(flags[file], (file,)) for file in files), lambda file: file.parent)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if check(folders, args.cache, pool) else 1


if __name__ == "__main__":
    sys.exit(main())
