"""Holds every include to the table of folders in docs/architecture.md."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TABLE = Path("docs/architecture.md")
FOLDERS = [Path(row) for row in re.findall(r"^\| `(src/.+?)` \|", (ROOT / TABLE).read_text(), re.M)]

# These modules may include only themselves, base and what is listed.
NARROWED: dict[str, set[str]] = {
    "text": set(),
    "sched": set(),
    "protocol": {"fields"},
    "server": {"fields", "protocol"},
    "cli": {"fields", "protocol", "server"},
    "python": {"fields", "protocol", "server"},
}
# All other code reaches the built-in platform as it would a plugin.
PLATFORM_LIST = Path("src/engine/setup/platforms.cpp")

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def module_of(path: Path) -> str:
    return path.parts[1] if path.parts[0] == "src" else path.parts[0]


def may_include(source: Path, folder: Path) -> bool:
    """Whether a file may include one from this folder of src/."""
    own, other = module_of(source), module_of(folder)
    if own in NARROWED and other not in {own, "base"} | NARROWED[own]:
        return False
    if other == "cpu" and own != "cpu":
        return source == PLATFORM_LIST
    if source.parts[0] != "src":
        return own in NARROWED
    return folder in FOLDERS[: FOLDERS.index(source.parent) + 1]


def included_folder(root: Path, source: Path, name: str) -> Path | None:
    """The folder of src/ that an include leads to, however it is spelled."""
    for base in (source.parent, Path("src")):
        target = Path(os.path.normpath(base / name))
        if (root / target).is_file():
            return target.parent if target.parts[0] == "src" else None
    return None


def violations(root: Path, source: Path) -> Iterator[str]:
    if source.parts[0] == "src" and source.parent not in FOLDERS:
        yield f"{source}: its folder has no row in {TABLE}"
        return
    for number, line in enumerate((root / source).read_text("utf-8").splitlines(), 1):
        include = INCLUDE.match(line)
        folder = included_folder(root, source, include[1]) if include else None
        if folder is not None and not may_include(source, folder):
            yield f"{source}:{number}: may not include {folder}"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT
    found = [
        f"{TABLE}: {folder} does not exist" for folder in FOLDERS if not (ROOT / folder).is_dir()
    ]
    found += [
        violation
        for folder in ("include", "src", "plugins", "python", "examples")
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in (".h", ".cpp", ".cu")
        for violation in violations(root, path.relative_to(root))
    ]
    for violation in found:
        print(violation)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
