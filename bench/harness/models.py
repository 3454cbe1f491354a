"""Random models of a shape in each peer's format, made once and kept in a cache."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.programs import BENCH, installed, output_of
from harness.random_gguf import Config, write_gguf

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep/bench"

# No peer looks for a model or reports its use, and those that need an address get loopback.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(BENCH),
}


def read_config(shape: Path) -> Config:
    return dict(json.loads((shape / "config.json").read_text()))


def cached(shape: Path, suffix: str, write: Callable[[Path], object]) -> Path:
    digest = hashlib.sha256((shape / "config.json").read_bytes()).hexdigest()[:8]
    path = CACHE / f"{shape.name}-{digest}-{suffix}"
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.tmp")
        write(draft)
        draft.rename(path)
    return path


def gguf_model(shape: Path, matrix_type: str) -> Path:
    write = partial(write_gguf, read_config(shape), matrix_type)
    return cached(shape, f"{matrix_type}.gguf", write)


def checkpoint(shape: Path) -> Path:
    command = [sys.executable, "-m", "harness.random_checkpoint", shape]
    return cached(shape, "safetensors", lambda path: output_of([*command, path], OFFLINE))


def openvino_model(shape: Path, venv: Path) -> Path:
    command = [installed(venv / "bin/optimum-cli"), "export", "openvino", "-m", checkpoint(shape)]
    command += ["--task", "text-generation-with-past", "--disable-convert-tokenizer"]
    return cached(shape, "openvino", lambda path: output_of([*command, path], OFFLINE))
