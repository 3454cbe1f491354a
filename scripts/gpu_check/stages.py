"""The checks of each stage."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from gpu_check import pack
from gpu_check.runner import ROOT, Check, Command

TARGETS = ["lockstep_program", "cuda_plugin", "platform_test", "cuda_kernels_test", "_core"]
ON_DEVICE = ROOT / "tests/cuda/on_device"
REPORT = {"LOCKSTEP_CUDA_REPORT": "1"}
NO_HOPPER = {"LOCKSTEP_CUDA_HOPPER": "0"}
MODELS = ["heads-of-64", "heads-of-128", "experts", "latent-attention"]
MODELS += ["delta-net", "wide-window", "sinks", "heads-of-96"]


@dataclass(frozen=True)
class Setting:
    platform: str
    devices: int
    build: Path
    is_built: bool
    pack: Path | None

    @property
    def is_rehearsal(self) -> bool:
        return self.platform != "cuda"

    @property
    def program(self) -> Path:
        return self.build / "bin/lockstep"

    @property
    def kernel_tests(self) -> Path:
        return self.build / "bin/cuda_kernels_test"

    def environment(self) -> dict[str, str]:
        env = {
            "LOCKSTEP_BUILD_DIR": str(self.build),
            "LOCKSTEP_TEST_PLATFORM": self.platform,
            "LOCKSTEP_TEST_DEVICES": str(self.devices),
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "LD_LIBRARY_PATH": around("LD_LIBRARY_PATH", self.build / "lib", *wheel_libraries()),
            "PYTHONPATH": around("PYTHONPATH", self.build / "python"),
        }
        if self.is_rehearsal:
            plugins = around("LOCKSTEP_PLUGIN_PATH", self.build / pack.TEST_PLATFORMS)
            env |= {"LOCKSTEP_PLUGIN_PATH": plugins, "CUDA_VISIBLE_DEVICES": ""}
        return os.environ | env


def around(variable: str, first: Path, *last: Path) -> str:
    return ":".join(filter(None, [str(first), os.getenv(variable), *map(str, last)]))


def wheel_libraries() -> list[Path]:
    """Where torch's wheels have cuBLASLt and NCCL, which may be a machine's only copies."""
    spec = find_spec("nvidia")
    roots = (spec.submodule_search_locations or []) if spec else []
    return [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]


def python(*arguments: object) -> Command:
    return [sys.executable, *arguments]


def cmake(source: Path, build: Path, targets: list[str], *definitions: str) -> list[Command]:
    interpreter = f"-DLOCKSTEP_PYTHON={sys.executable}"
    return [
        ["cmake", "-GNinja", "-S", source, "-B", build, interpreter, *definitions],
        ["ninja", "-C", build, "-k", 0, *targets],
    ]


def build(s: Setting) -> list[Check]:
    starts: list[Command] = [[s.program, "info"], python("-c", "import lockstep")]
    if s.is_built:
        return [Check("the given build starts", starts, needs=[s.program])]
    folders = "--prefix", s.build, "--build-folder", s.build / "torch-plugin"
    torch_plugin = python("-P", "python/lockstep/build_torch_plugin.py", *folders)
    peer = [] if s.is_rehearsal else [torch_plugin]
    if s.pack is None:
        steps = cmake(
            ROOT, s.build, ["all"] if s.is_rehearsal else TARGETS, "-DLOCKSTEP_BUILD_TESTS=ON"
        )
        return [Check("from the sources", [*steps, *starts, *peer], needs=["cmake", "ninja"])]
    pack.unpack(s.pack, s.build)
    binding = cmake(ROOT / "scripts/gpu_check/binding", s.build, ["_core"])
    nanobind = {"PYTHONPATH": f"{s.build / 'binding'}:{s.build / 'python'}"}
    is_current = python("-m", "gpu_check.pack", s.build)
    return [
        Check("the pack is of these sources", [starts[0], is_current]),
        Check("the Python package", [*binding, starts[1]], nanobind, needs=["cmake", "ninja"]),
        *(Check("the torch plugin, as a peer", [command]) for command in peer),
    ]


def conformance(s: Setting) -> list[Check]:
    suite = s.build / "bin/platform_test"
    if s.is_rehearsal:
        few = "--gtest_filter=*Buffer*:*Norms*"
        return [Check("a part of the platforms' suite", [[suite, few]], needs=[suite])]
    return [
        Check("the platforms' suite", [[suite]], needs=[suite]),
        Check("kernels against the host's model", [[s.kernel_tests]], needs=[s.kernel_tests]),
        Check("the suite, without Hopper's kernels", [[suite]], NO_HOPPER, [suite]),
        Check("cuBLASLt's verdicts", [small_job(shrunk("qwen3-8b", s), s)], REPORT, [s.program]),
        Check("the baseline against transformers", [python("bench/gpu_baseline.py", "--check")]),
    ]


def same_bits(s: Setting) -> list[Check]:
    def pytest(name: str, *arguments: object) -> Check:
        command = python("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *arguments)
        # torch would start a thread for every core in each of these processes.
        return Check(name, [command], {"OMP_NUM_THREADS": "2"}, needs=[s.program])

    layouts, weights = ON_DEVICE / "same_bits.py", ON_DEVICE / "weights.py"
    if s.is_rehearsal:
        return [pytest("one tiny model", layouts, weights)]
    by_model = [pytest(model, layouts, "-k", model) for model in MODELS]
    return [*by_model, pytest("updates, digests and sleep", weights)]


def shrunk(shape: str, s: Setting, **changes: int) -> Path:
    """Two layers of one of the benchmarks' shapes, and in a rehearsal narrow ones."""
    config = json.loads((ROOT / "bench/shapes" / shape / "config.json").read_text())
    config |= {"num_hidden_layers": 2, "vocab_size": 4096, "max_position_embeddings": 16384}
    if s.is_rehearsal:
        config |= {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
        config |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    folder = s.build / "gpu-check" / shape
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def small_job(model: Path, s: Setting) -> Command:
    lengths = (3, 20) if s.is_rehearsal else (3, 40, 270)
    rows = [{"prompt_token_ids": [token % 256 for token in range(length)]} for length in lengths]
    (model / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    flags = "-n 2 --top-p 0.9 --max-tokens 4 --load-format dummy --max-model-len 512"
    flags += f" --max-num-seqs 8 --max-num-batched-tokens 512 --platform {s.platform}"
    return [s.program, "generate", "-m", model, "-i", model / "rows.jsonl", *flags.split()]


def sanitizer(s: Setting) -> list[Check]:
    dense = shrunk("qwen3-0.6b", s)
    experts = shrunk("deepseek-v2-lite-3", s, n_routed_experts=8, moe_intermediate_size=128)
    jobs = {"a dense model": small_job(dense, s), "DeepSeek": small_job(experts, s)}
    if s.is_rehearsal:
        return [Check(f"{name}, with no sanitizer", [job]) for name, job in jobs.items()]
    # The library's kernels are not ours to check, and trying them out takes long here.
    env = {"LOCKSTEP_CUDA_LIBRARY": "0"}
    states = "--gtest_filter=*Convolution*:*DeltaRule*:*Gate*"
    tests: dict[str, Command] = {
        "the kernels' tests": [s.kernel_tests],
        "the ops of delta nets": [s.build / "bin/platform_test", states],
    }
    return [
        Check(
            f"{tool}: {name}",
            [["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *job]],
            env,
            needs=["compute-sanitizer", s.program],
        )
        for tool in ("memcheck", "racecheck")
        for name, job in (tests | jobs).items()
    ]


def benchmark(s: Setting) -> list[Check]:
    compare = python("bench/compare_gpu.py", "--program", s.program)
    if not s.is_rehearsal:
        return [Check("the targets of speed and memory", [compare], needs=[s.program])]
    shape = shrunk("qwen2.5-0.5b", s, num_hidden_layers=1)
    rehearsal = [*compare, "--rehearse", "--rounds", 1, shape]
    return [Check("its steps, on the CPU", [rehearsal], {"TRITON_INTERPRET": "1"}, [s.program])]


@dataclass(frozen=True)
class Stage:
    checks: Callable[[Setting], list[Check]]
    weight: int  # Its share of the time, beside the others'.
    shows_output: bool = False


STAGES = {
    "build": Stage(build, 110),
    "conformance": Stage(conformance, 70),
    "same-bits": Stage(same_bits, 120),
    "sanitizer": Stage(sanitizer, 70),
    "benchmark": Stage(benchmark, 200, shows_output=True),
}
