"""llama.cpp as a peer, through llama-batched-bench. Its times include no sampling."""

import json
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.models import gguf_model
from harness.programs import installed, output_of, seconds_until
from harness.report import FEATURES
from harness.workloads import JOBS, START, START_PROMPT_TOKENS, Job

from comparison.contender import Match, Measurement

SETTINGS = ["-fa on", "-fa off"]
UNIFIED_CACHE = "-fa on -kvu"  # Samples read one copy of their prompt's KV.
PILOT_STEPS = 4
PILOT_STREAMS = 64  # Smaller batches are cheap enough to run whole with each setting.

# ggml prints its features only when asked, and two builds cannot share a process.
PRINT_FEATURES = """import ctypes, sys
describe = ctypes.CDLL(sys.argv[1]).llama_print_system_info
describe.restype = ctypes.c_char_p
print(describe().decode())"""


@dataclass(frozen=True)
class Batch:
    """A run of llama-batched-bench."""

    prompt_tokens: int
    streams: int
    steps: int
    shares_prompt: bool


@dataclass(frozen=True)
class Timing:
    prompt_token_seconds: float
    step_seconds: float


def batch_of(job: Job) -> Batch:
    """The tool can share only one prompt, so all of a group job's streams decode behind one.

    That is no more work than ours. The rollout job gets the batch of decode64, and one run
    serves both.
    """
    return Batch(job.prompt_tokens, job.streams, 128 if job.new_tokens > 1 else 1, job.samples > 1)


def pilot_of(batch: Batch) -> Batch:
    """A few steps from the middle of the batch. Copies of one prompt fill the cache cheaply."""
    prompt_tokens = batch.prompt_tokens + batch.steps // 2
    return replace(batch, prompt_tokens=prompt_tokens, steps=PILOT_STEPS, shares_prompt=True)


def tokens_per_second(workload: str, timing: Timing) -> float:
    job = JOBS[workload]
    if workload == "prefill":
        return 1 / timing.prompt_token_seconds
    if workload.startswith("decode"):
        return job.streams / timing.step_seconds
    prefill = job.prompts * job.prompt_tokens * timing.prompt_token_seconds
    return job.streams * job.new_tokens / (prefill + (job.new_tokens - 1) * timing.step_seconds)


def check_features(program: Path, variant: str) -> None:
    """A build for a generic CPU is many times slower, and no fair peer."""
    library = program.with_name("libllama.so")
    features = output_of([sys.executable, "-c", PRINT_FEATURES, library])
    cpu_flags = Path("/proc/cpuinfo").read_text().split()
    needed = ["avx2"] if variant == "avx2" else FEATURES
    for feature in needed:
        if feature in cpu_flags and f"{feature.upper().removesuffix('F')} = 1" not in features:
            sys.exit(f"{program} does not use this CPU's {feature}; see bench/install_peers")
    if variant == "avx2" and "AVX512" in features:
        sys.exit(f"{program} uses AVX-512, so it is no AVX2 build")


def library_version(program: Path) -> str:
    """The source package has no build number, so the archive's version names it best."""
    archives = sorted(program.parents[2].glob("llama_cpp_python-*.tar.gz"))
    release = re.search(r"-([\d.]+)\.tar", archives[-1].name) if archives else None
    return f"from llama-cpp-python {release[1]}" if release else "of unknown version"


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, match: Match, peers: Path) -> None:
        build = "llama-avx2" if match.variant == "avx2" else "llama-native"
        self.match = match
        self.program = installed(peers / build / "bin/llama-batched-bench")
        check_features(self.program, match.variant)
        self.version = library_version(self.program)
        self.timings: dict[tuple[Batch, str, int], Timing] = {}
        self.best: dict[str, str] = {}

    def takes(self, workload: str) -> bool:
        return True

    def prepare(self, workloads: list[str]) -> None:
        self.model = gguf_model(
            self.match.shape, "Q8_0" if self.match.variant == "int8" else "BF16"
        )

    def measure(self, workload: str, turn: int) -> Measurement:
        if workload == START:
            return self.time_start()
        settings = [self.best[workload]] if workload in self.best else self.finalists(workload)
        rates = self.rates(workload, batch_of(JOBS[workload]), settings, turn)
        best = self.best[workload] = max(rates, key=rates.__getitem__)
        return Measurement(rates[best], self.version, best)

    def finalists(self, workload: str) -> list[str]:
        """The settings that get a full run in the first round. Later rounds use the best."""
        batch = batch_of(JOBS[workload])
        if batch.streams < PILOT_STREAMS:
            return SETTINGS
        settings = [*SETTINGS, UNIFIED_CACHE] if batch.shares_prompt else SETTINGS
        rates = self.rates(workload, pilot_of(batch), settings, turn=0)
        shown = ", ".join(f"{setting}: {rate:.0f}" for setting, rate in rates.items())
        print(f"llama.cpp's pilot of {workload}: {shown}", file=sys.stderr)
        winner, runner_up = sorted(rates, key=rates.__getitem__, reverse=True)[:2]
        already_timed = [setting for timed, setting, _ in self.timings if timed == batch]
        # A pilot flatters the unified cache, whose steps slow down as all the streams add to it.
        return [winner, runner_up] if winner == UNIFIED_CACHE else [winner, *already_timed]

    def rates(
        self, workload: str, batch: Batch, settings: list[str], turn: int
    ) -> dict[str, float]:
        rates = {}
        for setting in settings:
            key = (batch, setting, turn)
            if key not in self.timings:
                self.timings[key] = self.time_batch(batch, setting)
            rates[setting] = tokens_per_second(workload, self.timings[key])
        return rates

    def command(self, batch: Batch, setting: str) -> list[Any]:
        prompt_copies = 1 if setting == UNIFIED_CACHE else batch.streams
        context = prompt_copies * batch.prompt_tokens + batch.streams * batch.steps
        command: list[Any] = [self.program, "-m", self.model, "--offline", "-c", context]
        command += ["-t", self.match.threads, "-tb", self.match.threads, *setting.split()]
        command += ["-npp", batch.prompt_tokens, "-ntg", batch.steps, "-npl", batch.streams]
        return [*command, "-pps"] if batch.shares_prompt else command

    def time_batch(self, batch: Batch, setting: str) -> Timing:
        output = output_of([*self.command(batch, setting), "--output-format", "jsonl"])
        lines = [line for line in output.splitlines() if "t_pp" in line]
        if not lines:
            sys.exit(f"{self.program} gave no result for {batch}; build it with install_peers")
        result = json.loads(lines[0])
        return Timing(1 / result["speed_pp"], result["t_tg"] / batch.steps)

    def time_start(self) -> Measurement:
        """The tool prints its header after a 16-token prompt, without the output layer."""
        command = self.command(Batch(START_PROMPT_TOKENS, 1, 1, False), SETTINGS[0])
        return Measurement(seconds_until("n_kv_max", command), self.version, SETTINGS[0])
