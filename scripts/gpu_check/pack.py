"""The pack: a build, and what it needs that a machine without our system packages may lack."""

import hashlib
import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpu_check.runner import ROOT

DEFAULT_FOLDER = ROOT / "build-pack"
ARCHIVE = "lockstep.tar.xz"
SOURCES_HASH = "sources.sha256"

BINARIES = [
    "bin/lockstep",
    "bin/platform_test",
    "bin/cuda_kernels_test",
    "lib/liblockstep.so.0",
    "lib/liblockstep_comm.so.0",
    "lib/lockstep/lockstep-worker",
    "lib/lockstep/grammar/host.so",
    "lib/lockstep/grammar/llguidance/_lib.abi3.so",
    "lib/lockstep/plugins/cuda.so",
]
# For a rehearsal.
TEST_PLATFORMS = "tests/platforms"
# These belong with the machine's loader and compiler.
RUNTIME = re.compile(r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s|lockstep\w*)\.so")
# So do these folders of headers, or with its Python. Any other folder is a library's.
RUNTIME_HEADERS = re.compile(
    r"(c\+\+|[\w-]+-linux-gnu|linux|asm[\w-]*|sys|bits|gnu|net|netinet|arpa"
    r"|python[\w.]*|nanobind)(/|$)"
)
COMPILED_FOLDERS = ["include", "src", "plugins/cuda", "tests/cuda", "tests/platform"]


def sources_hash() -> str:
    """A hash of the sources that the binaries were compiled from."""
    digest = hashlib.sha256()
    for folder in COMPILED_FOLDERS:
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
                digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def libraries_of(binaries: list[Path]) -> dict[str, Path]:
    found = re.findall(r"^\s*(\S+) => (/\S+)", output_of("ldd", *binaries), re.MULTILINE)
    return {name: Path(path) for name, path in found if not RUNTIME.match(name)}


def binding_of(build: Path) -> Path:
    modules = list(build.glob("python/lockstep/_core.*.so"))
    if not modules:
        sys.exit("the build lacks the Python package; it needs LOCKSTEP_PYTHON")
    return max(modules, key=lambda module: module.stat().st_mtime)


def link_inputs(build: Path) -> list[str]:
    """The words of the command with which the build has linked the binding."""
    module = binding_of(build).relative_to(build)
    return shlex.split(output_of("ninja", "-C", build, "-t", "commands", "-s", module))


def included_headers(build: Path) -> set[Path]:
    """All that the compiler has read for the binding, from outside the project."""
    objects = [word for word in link_inputs(build) if word.endswith(".o")]
    listing = output_of("ninja", "-C", build, "-t", "deps", *objects)
    paths = {(build / name).resolve() for name in re.findall(r"^ +(.+)", listing, re.MULTILINE)}
    return {path for path in paths if not (path.is_relative_to(ROOT) or path.is_relative_to(build))}


def add_library_headers(build: Path, include: Path) -> None:
    """It copies whole folders, since another compiler may choose other headers among them."""
    for folder in {header.parent for header in included_headers(build)}:
        _, found, name = str(folder).rpartition("/include/")
        if found and not RUNTIME_HEADERS.match(name):
            (include / name).mkdir(parents=True, exist_ok=True)
            for header in filter(Path.is_file, folder.iterdir()):
                shutil.copy(header, include / name)


def add_binding_inputs(build: Path, folder: Path) -> None:
    """The binding is compiled on the other machine, for its Python.

    What that needs is read from the finished build, so a new dependency needs no edit here.
    """
    nanobind = importlib.util.find_spec("nanobind")
    if nanobind is None or nanobind.origin is None:
        sys.exit(f"{sys.executable} has no nanobind")
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(nanobind.origin).parent, folder / "nanobind", ignore=caches)
    add_library_headers(build, folder / "include")
    for word in link_inputs(build):
        if word.endswith(".a") and "nanobind" not in Path(word).name:
            output_of("strip", "--strip-debug", "-o", folder / Path(word).name, build / word)


def make_pack(build: Path, folder: Path, names: Sequence[str] = BINARIES) -> None:
    binaries = [build / name for name in names]
    if missing := [str(path) for path in binaries if not path.exists()]:
        sys.exit(f"the build lacks {', '.join(missing)}; it needs nvcc, and the tests")
    binaries += (build / TEST_PLATFORMS).glob("*.so")
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        for binary in binaries:
            copy = tree / binary.relative_to(build)
            copy.parent.mkdir(parents=True, exist_ok=True)
            output_of("strip", "--strip-debug", "-o", copy, binary)  # Names stay, for backtraces.
        (tree / "spare").mkdir()
        # The grammar library needs no other, and ldd cannot list a filter such as its host.
        linked = [path for path in binaries if "grammar" not in path.relative_to(build).parts]
        for name, path in libraries_of([*linked, binding_of(build)]).items():
            shutil.copy(path, tree / "spare" / name)
        add_binding_inputs(build, tree / "binding")
        (tree / SOURCES_HASH).write_text(sources_hash())
        folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(folder / ARCHIVE, "w:xz", preset=1) as archive:
            archive.add(tree, ".")
    print(f"{folder / ARCHIVE}: {(folder / ARCHIVE).stat().st_size / 2**20:.1f} MiB")


def unpack(folder: Path, build: Path) -> None:
    """It installs only the spare libraries that this machine lacks, so that they hide none."""
    build.mkdir(parents=True, exist_ok=True)
    output_of("tar", "--no-same-owner", "-xf", folder / ARCHIVE, "-C", build)
    ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
    installed = {line.split()[0] for line in output_of(ldconfig, "-p").splitlines()}
    for library in (build / "spare").iterdir():
        if library.name not in installed:
            shutil.copy(library, build / "lib")


def check_sources(build: Path) -> None:
    if (build / SOURCES_HASH).read_text() != sources_hash():
        sys.exit("the pack was built from other sources than these; make it again with --pack")


if __name__ == "__main__":
    check_sources(Path(sys.argv[1]))
