"""Checks that each folder includes only the folders below it (see docs/architecture.md)."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The folders of src/, lowest first. Public headers are open to all.
LAYERS = [
    *("base", "tensor", "comm", "platform", "cpu", "weights", "layers", "models"),
    *("text", "image", "sched", "worker", "engine", "server", "cli"),
]
# These may include only base and what is listed.
NARROWED: dict[str, set[str]] = {"text": set(), "sched": set(), "server": set(), "cli": {"server"}}
# All other code reaches the built-in platform as it would a plugin.
PLATFORM_LIST = Path("src/engine/platforms.cpp")

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def allowed_layers(source: Path) -> set[str]:
    """The folders of src/ that a file may include."""
    if source.parts[0] == "python":
        return {"base", "server"}  # It links only the part that reads requests.
    if source.parts[0] != "src":
        return set()
    layer = source.parts[1]
    if layer in NARROWED:
        return {"base", layer} | NARROWED[layer]
    below = set(LAYERS[: LAYERS.index(layer)])
    if source != PLATFORM_LIST:
        below.discard("cpu")
    return below | {layer}


def included_layer(root: Path, source: Path, name: str) -> str | None:
    """The folder of src/ that an include leads to, however it is spelled."""
    for base in (source.parent, Path("src")):
        target = Path(os.path.normpath(base / name))
        if (root / target).is_file():
            return target.parts[1] if target.parts[0] == "src" else None
    return None


def violations(root: Path, source: Path) -> Iterator[str]:
    if source.parts[0] == "src" and source.parts[1] not in LAYERS:
        yield f"{source}: its folder is not among the layers in scripts/check_layers.py"
        return
    allowed = allowed_layers(source)
    for number, line in enumerate((root / source).read_text("utf-8").splitlines(), 1):
        include = INCLUDE.match(line)
        layer = included_layer(root, source, include[1]) if include else None
        if layer is not None and layer not in allowed:
            yield f"{source}:{number}: may not include src/{layer}"


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    found = [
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
