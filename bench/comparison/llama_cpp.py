"""llama.cpp as a peer, through llama_driver.cpp. Its times include no sampling."""

import hashlib
import re
import sys
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.models import gguf_model
from harness.programs import installed, output_of, seconds_until
from harness.report import FEATURES
from harness.workloads import START, START_PROMPT_TOKENS, Workload

from comparison.contender import Match, Measurement
from comparison.llama_script import Chunk, Step, counted, sampled, steps_of

DRIVER = Path(__file__).with_name("llama_driver.cpp")
WARM_UP = Step(True, [Chunk(0, 0, 16, True)], ["drop 0"])
CONTEXT_MULTIPLE = 256  # Of llama.cpp's caches.
KV_TYPES = ["f16", "bf16", "f32"]
UBATCHES = [256, 512, 1024]

# ggml prints its features only when asked, and two builds cannot share a process.
PRINT_FEATURES = """import ctypes, sys
describe = ctypes.CDLL(sys.argv[1]).llama_print_system_info
describe.restype = ctypes.c_char_p
print(describe().decode())"""


@dataclass(frozen=True)
class Setting:
    has_flash_attention: bool = True
    kv_type: str = "f16"
    is_unified: bool = False  # Sequences then read one copy of the KV that they share.
    ubatch: int = 512

    def __str__(self) -> str:
        """As the flags of llama.cpp's own tools."""
        flags = f"-fa {'on' if self.has_flash_attention else 'off'} -ub {self.ubatch}"
        return f"{flags} -ctk {self.kv_type} -ctv {self.kv_type}{' -kvu' * self.is_unified}"


def context_of(steps: list[Step], sequences: int, setting: Setting) -> int:
    if setting.is_unified:
        return sum(step.rows for step in steps)
    longest = max(chunk.position + chunk.rows for step in steps for chunk in step.chunks)
    return sequences * (longest + -longest % CONTEXT_MULTIPLE)


def build_driver(library: Path) -> Path:
    """Beside the libraries that it loads, once for each version of its source."""
    program = library.with_name(f"driver-{hashlib.sha256(DRIVER.read_bytes()).hexdigest()[:8]}")
    if not program.exists():
        source = library.parents[2] / "llama-source"
        command = ["c++", "-std=c++20", "-O2", DRIVER, "-o", program]
        command += [f"-I{source / 'include'}", f"-I{source / 'ggml/include'}"]
        output_of([*command, f"-L{library.parent}", "-lllama", "-lggml-base", "-Wl,-rpath,$ORIGIN"])
    return program


def check_features(library: Path, variant: str) -> None:
    """A build for a generic CPU is many times slower, and no fair peer."""
    features = output_of([sys.executable, "-c", PRINT_FEATURES, library])
    cpu_flags = Path("/proc/cpuinfo").read_text().split()
    needed = ["avx2"] if variant == "avx2" else FEATURES
    for feature in needed:
        if feature in cpu_flags and f"{feature.upper().removesuffix('F')} = 1" not in features:
            sys.exit(f"{library} does not use this CPU's {feature}; see bench/install_peers")
    if variant == "avx2" and "AVX512" in features:
        sys.exit(f"{library} uses AVX-512, so it is no AVX2 build")


def library_version(library: Path) -> str:
    """The source package has no build number, so the archive's version names it best."""
    archives = sorted(library.parents[2].glob("llama_cpp_python-*.tar.gz"))
    release = re.search(r"-([\d.]+)\.tar", archives[-1].name) if archives else None
    return f"from llama-cpp-python {release[1]}" if release else "of unknown version"


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, match: Match, peers: Path) -> None:
        build = "llama-avx2" if match.variant == "avx2" else "llama-native"
        self.match = match
        self.library = installed(peers / build / "bin/libllama.so")
        check_features(self.library, match.variant)
        self.version = library_version(self.library)
        self.best: dict[str, Setting] = {}

    def takes(self, workload: str) -> bool:
        return True

    def prepare(self, workloads: list[str]) -> None:
        self.program = build_driver(self.library)
        self.model = gguf_model(
            self.match.shape, "Q8_0" if self.match.variant == "int8" else "BF16"
        )

    def measure(self, workload: str) -> Measurement:
        if workload == START:
            return self.time_start()
        work = self.match.workloads[workload]
        if workload not in self.best:
            self.best[workload] = self.choose_setting(workload, work)
        setting = self.best[workload]
        return Measurement(self.rate(work, setting, is_pilot=False), self.version, str(setting))

    def choose_setting(self, name: str, work: Workload) -> Setting:
        """Pilots choose the kind of attention, and then the size of a prompt's batches."""

        @cache
        def pilot(setting: Setting) -> float:
            rate = self.rate(work, setting, is_pilot=True)
            print(f"llama.cpp's pilot of {name} with {setting}: {rate:.4g}", file=sys.stderr)
            return rate

        kinds = [Setting(flash, kv_type) for flash in (True, False) for kv_type in KV_TYPES]
        if work.samples > 1 or work.system_tokens:
            # Without flash attention, each row would multiply with the keys of all sequences.
            flash = max((kind for kind in kinds if kind.has_flash_attention), key=pilot)
            kinds.append(replace(flash, is_unified=True))
        best = max(kinds, key=pilot)
        if work.times_only_decoding:
            return best
        return max((replace(best, ubatch=ubatch) for ubatch in UBATCHES), key=pilot)

    def rate(self, work: Workload, setting: Setting, is_pilot: bool) -> float:
        steps = steps_of(work, setting.ubatch)
        weights = sampled(work, steps) if is_pilot else counted(work, steps)
        script = [WARM_UP, *steps[: max(weights) + 1]]
        skipped = {i + 1 for i in range(len(steps)) if is_pilot and i not in weights}
        with self.command(script, work.streams, setting, skipped) as command:
            _, *seconds = map(float, re.findall(r"seconds (\S+)", output_of(command)))
        return work.counted_tokens / sum(seconds[i] * weight for i, weight in weights.items())

    @contextmanager
    def command(
        self, steps: list[Step], sequences: int, setting: Setting, skipped: Container[int] = ()
    ) -> Iterator[list[Any]]:
        with tempfile.NamedTemporaryFile("w") as script:
            for i, step in enumerate(steps):
                print(*step.lines(i not in skipped), sep="\n", file=script)
            script.flush()
            command = [self.program, self.model, script.name, self.match.threads, sequences]
            command += [context_of(steps, sequences, setting), int(setting.has_flash_attention)]
            yield [*command, setting.kv_type, int(setting.is_unified), setting.ubatch]

    def time_start(self) -> Measurement:
        """The clock stops before the output layer."""
        prompt = Step(True, [Chunk(0, 0, START_PROMPT_TOKENS, False)])
        with self.command([prompt], 1, Setting()) as command:
            return Measurement(seconds_until("seconds", command), self.version, str(Setting()))
