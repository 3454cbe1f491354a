"""Runs clang-tidy on the given source files, and on the project's headers that they include.

clang-tidy spends nine tenths of its time walking the standard and third-party headers. So files of
one folder with the same flags are checked as one translation unit, which walks those once, and a
unit whose whole input has passed before is skipped.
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

    def clang(self, *action: str) -> subprocess.CompletedProcess[bytes]:
        command = [CLANG, *action, *self.arguments(), str(self.files[-1])]
        return subprocess.run(command, capture_output=True)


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


def folder_of(file: Path) -> Path:
    """A plugin counts as one folder."""
    return next((path for path in file.parents if path.parent == ROOT / "plugins"), file.parent)


def group(files: list[Path], flags: dict[Path, tuple[str, ...]]) -> list[Unit]:
    """The largest units first, so that no long one starts last."""
    groups = defaultdict(list)
    for file in files:
        groups[folder_of(file), flags[file]].append(file)
    units = [Unit(common, tuple(members)) for (_, common), members in groups.items()]
    return sorted(units, key=lambda unit: -len(unit.files))


def input_digest(unit: Unit) -> str:
    """Covers all that can change a verdict, comments and macros too, but not where ROOT is."""
    parts = [
        subprocess.check_output([TIDY, "--version"]),
        subprocess.check_output([TIDY, "--dump-config", str(unit.files[-1]), "--"]),
        Path(__file__).read_bytes(),
        shlex.join(unit.arguments()).encode(),
        *(file.read_bytes() for file in unit.files),
        unit.clang("-E", "-frewrite-includes").stdout,
    ]
    return hashlib.sha256(b"\0".join(parts).replace(bytes(ROOT), b"")).hexdigest()


def findings(unit: Unit) -> str:
    # Two files may each have a private name of their own; then they cannot share a unit.
    if len(unit.files) > 1 and unit.clang("-fsyntax-only").returncode != 0:
        middle = len(unit.files) // 2
        halves = unit.files[:middle], unit.files[middle:]
        return "".join(findings(replace(unit, files=half)) for half in halves)
    # Including source files is our doing here, and no fault of theirs.
    own_doing = ["--checks=-bugprone-suspicious-include"] if len(unit.files) > 1 else []
    command = [TIDY, "--quiet", *own_doing, str(unit.files[-1]), "--", *unit.arguments()]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return ""
    return result.stdout or f"{TIDY} failed on {unit.files[-1]}:\n{result.stderr}"


def passes(unit: Unit, cache: Path) -> bool:
    stamp = cache / input_digest(unit)
    if stamp.exists():
        return True
    if found := findings(unit):
        print(found, flush=True)
        return False
    stamp.touch()
    return True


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
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(lambda unit: passes(unit, args.cache), group(files, flags)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
