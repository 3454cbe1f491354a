"""The peers with a Python interface. Each runs as a worker that stays loaded between its turns."""

import json
import sys
from contextlib import ExitStack
from ctypes.util import find_library
from dataclasses import asdict
from pathlib import Path
from subprocess import Popen
from typing import Any

from harness.models import OFFLINE, checkpoint, openvino_model, read_config
from harness.programs import installed, read_until, running
from harness.random_gguf import is_deepseek
from harness.workloads import LONG_WORKLOADS

from comparison.contender import Match, Measurement
from comparison.worker import REPLY


def read_reply(worker: Popen[str]) -> Any:
    return json.loads(read_until(worker, REPLY).partition(REPLY)[2])


class PythonPeer:
    title: str
    module: str
    takes_deepseek = False
    workloads: tuple[str, ...] = ("rollout", "group")

    def __init__(self, match: Match, peers: Path, dtype: str, workers: ExitStack) -> None:
        self.name = self.title if dtype == "bfloat16" else f"{self.title} in {dtype}"
        self.dtype = dtype
        self.match = match
        self.venv = peers / self.module
        self.workers = workers

    def python(self) -> Path:
        return installed(self.venv / "bin/python")

    def model(self) -> Path:
        return checkpoint(self.match.shape)

    def environment(self) -> dict[str, str]:
        return OFFLINE

    def takes(self, workload: str) -> bool:
        if is_deepseek(read_config(self.match.shape)) and not self.takes_deepseek:
            return False
        return self.match.variant == "bf16" and workload in self.workloads

    def prepare(self, workloads: list[str]) -> None:
        command = [self.python(), "-m", f"comparison.{self.module}_worker"]
        command += [self.model(), self.match.threads, self.dtype]
        self.worker = self.workers.enter_context(running(command, self.environment()))
        self.version, self.setting = read_reply(self.worker)

    def measure(self, workload: str) -> Measurement:
        print(
            json.dumps(asdict(self.match.workloads[workload])), file=self.worker.stdin, flush=True
        )
        return Measurement(read_reply(self.worker), self.version, self.setting)


class Transformers(PythonPeer):
    title = "transformers"
    module = "transformers"
    takes_deepseek = True

    def python(self) -> Path:
        return Path(sys.executable)


class OpenVino(PythonPeer):
    title = "OpenVINO GenAI"
    module = "openvino"

    def model(self) -> Path:
        return openvino_model(self.match.shape, self.venv)


class Vllm(PythonPeer):
    title = "vLLM"
    module = "vllm"
    workloads = (*PythonPeer.workloads, *LONG_WORKLOADS)

    def environment(self) -> dict[str, str]:
        allocator = find_library("tcmalloc_minimal")
        if allocator is None:
            sys.exit("vLLM needs tcmalloc for its full speed: install libtcmalloc-minimal4")
        return {
            **OFFLINE,
            "LD_PRELOAD": f"{allocator}:{self.venv / 'lib/libiomp5.so'}",
            "OMP_NUM_THREADS": str(self.match.threads),
            # In a process of its own, its scheduler would take a core from the model.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }


PYTHON_PEERS = {peer.module: peer for peer in (Transformers, OpenVino, Vllm)}
