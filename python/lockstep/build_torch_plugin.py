"""Builds the platforms torch:cpu, torch:cuda and torch:npu against this Python's torch.

It needs CMake and a C++20 compiler. See docs/reference/torch-plugin.md.
"""

# It imports nothing of the package, so that a checkout can run it before that is built.
import argparse
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

PACKAGE = Path(__file__).parent


class BuildError(Exception):
    pass


def _package_folder(name: str) -> Path | None:
    """Without importing it, which takes seconds and may need a device."""
    spec = find_spec(name)
    folders = spec.submodule_search_locations if spec else None
    return Path(next(iter(folders))) if folders else None


def _first_with(file: str, folders: list[Path]) -> Path | None:
    return next((folder for folder in folders if (folder / file).is_file()), None)


def _cuda_include_folders(torch: Path) -> list[Path]:
    """The wheels beside torch have the very headers that it was built with, but for a few."""
    packages = torch.parent
    toolkit = Path(os.getenv("CUDA_HOME") or "/usr/local/cuda")
    folders = [*sorted(packages.glob("nvidia/*/include")), toolkit / "include"]
    folders += [packages / "triton/backends/nvidia/include", Path(sys.prefix) / "include"]
    for header in ("cuda_runtime.h", "crt/host_defines.h", "nccl.h"):
        if _first_with(header, [*folders, Path("/usr/include")]) is None:
            # NCCL is no part of the toolkit.
            remedy = "install NCCL's headers" if header == "nccl.h" else "set CUDA_HOME"
            raise BuildError(f"this torch is a CUDA build, but {header} is missing; {remedy}")
    return [folder for folder in folders if folder.is_dir()]


def _python_library() -> Path:
    return Path(*map(sysconfig.get_config_var, ("LIBDIR", "INSTSONAME")))


def _torch_settings() -> dict[str, object]:
    torch = _package_folder("torch")
    if torch is None:
        raise BuildError(f"{sys.executable} has no torch; install that first")
    build = runpy.run_path(str(torch / "version.py"))
    return {
        "TORCH_FOLDER": torch,
        "TORCH_VERSION": build["__version__"],
        "CUDA_INCLUDE_FOLDERS": _cuda_include_folders(torch) if build["cuda"] else [],
        "TORCH_NPU_FOLDER": _package_folder("torch_npu") or "",
        "PYTHON_PROGRAM": sys.executable,
        "PYTHON_LIBRARY": _python_library(),
    }


def _sources_and_headers(prefix: Path) -> tuple[Path, Path]:
    installed = prefix / "share/lockstep/plugins/torch"
    if installed.is_dir():
        return installed, prefix / "include"
    checkout = Path(__file__).resolve().parents[2]
    return checkout / "plugins/torch", checkout / "include"


def _cmake(*arguments: object) -> None:
    if shutil.which("cmake") is None:
        raise BuildError("cmake was not found; install it, and a C++ compiler")
    if subprocess.run(["cmake", *map(str, arguments)], stdout=sys.stderr).returncode != 0:
        raise BuildError("cmake failed; its messages are above")


def _definition(name: str, value: object) -> str:
    return f"-D{name}={';'.join(map(str, value)) if isinstance(value, list) else value}"


def build(options: argparse.Namespace, folder: Path) -> None:
    prefix = options.prefix.resolve()
    sources, headers = _sources_and_headers(prefix)
    settings = _torch_settings() | {
        "LOCKSTEP_INCLUDE_FOLDER": headers,
        "LOCKSTEP_LIBRARIES": sorted(prefix.glob("lib/liblockstep*.so.*")),
        "FOR_TESTS": options.for_tests,
    }
    definitions = [_definition(name, value) for name, value in settings.items()]
    generator = ["-GNinja"] if shutil.which("ninja") else []
    _cmake("-S", sources, "-B", folder, "--log-level=WARNING", *generator, *definitions)
    if options.configure_only:
        return
    _cmake("--build", folder, "--parallel", len(os.sched_getaffinity(0)))

    output = (options.output or prefix / "lib/lockstep/plugins").resolve()
    for stale in ("cuda.so", "npu.so", "mock.so"):  # They may be another torch's.
        (output / "torch" / stale).unlink(missing_ok=True)
    _cmake("--install", folder, "--prefix", output)
    print(f"built {output / 'torch.so'} for torch {settings['TORCH_VERSION']}", file=sys.stderr)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, help="a folder for LOCKSTEP_PLUGIN_PATH (Lockstep's own plugins)")
    add("--build-folder", type=Path, help="where to keep CMake's files (a temporary folder)")
    add("--prefix", type=Path, default=(PACKAGE / "bin").resolve().parent, help="Lockstep's folder")
    add("--for-tests", action="store_true", help="add torch:mock, and make warnings errors")
    add("--configure-only", action="store_true", help="stop at compile_commands.json")
    return parser.parse_args()


def main() -> int:
    options = _parse_arguments()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            build(options, options.build_folder or Path(scratch))
    except (BuildError, OSError) as error:
        print(f"cannot build the torch plugin: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
