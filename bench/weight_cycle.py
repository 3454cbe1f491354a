"""Measures what an RL loop does between rollouts. Prints a JSON object for each layout.

speed   a full update from BF16 tensors beside a one-thread memcpy of them, and waking from level 1
memory  the resident memory of all the engine's processes, as Linux counts it, over sleep cycles
share   the memory that the weights take with --dp replicas, over what they take with one
"""

import argparse
import ctypes
import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
from harness.rounds import Figures, argument_parser, medians, seconds
from transformers import AutoConfig, AutoModelForCausalLM

from lockstep import LLM, SamplingParams

MIB = 2**20
PROMPT_TOKENS = 256
Tensors = dict[str, torch.Tensor]


def random_tensors(model: str) -> Tensors:
    """Each tensor of the model once, so a tied head is left out."""
    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return {
        name: torch.empty(parameter.shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        for name, parameter in skeleton.named_parameters()
    }


def milliseconds(action: Callable[[], object]) -> float:
    return seconds(action) * 1e3


def roll_out(llm: LLM, prompts: int, length: int) -> None:
    ids = [[first + 3] * length for first in range(prompts)]
    llm.generate(ids, SamplingParams(max_tokens=2, ignore_eos=True), use_tqdm=False)


def measure_speed(llm: LLM, tensors: Tensors, args: argparse.Namespace) -> Figures:
    copies = [torch.zeros_like(tensor) for tensor in tensors.values()]

    def copy_all() -> None:
        for copy, tensor in zip(copies, tensors.values(), strict=True):
            ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)

    def one_round() -> Figures:
        times = {
            "memcpy_ms": milliseconds(copy_all),
            "update_ms": milliseconds(lambda: llm.update_weights(tensors)),
            "streamed_ms": milliseconds(lambda: llm.update_weights(iter(tensors.items()))),
        }
        roll_out(llm, 1, 4)
        llm.sleep(level=1)
        return times | {"wake_ms": milliseconds(llm.wake_up)}

    result = medians(one_round, args.rounds, warm_up=True)
    for name in ("update", "streamed"):
        result[f"{name}_over_memcpy"] = result[f"{name}_ms"] / result["memcpy_ms"]
    return result


def resident_mib() -> float:
    """Of this process and its children. Files are left out, and shared pages count once."""
    kib = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
        if os.getpid() in (parent, int(process.name)):
            lines = (process / "smaps_rollup").read_text().splitlines()
            counted = (line for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))
            kib += sum(int(line.split()[1]) for line in counted)
    return kib / 1024


def measure_memory(llm: LLM, tensors: Tensors, args: argparse.Namespace) -> Figures:
    # Scratch memory is returned too, so all that it can be counts against the share.
    held = sum(
        rank["weight_bytes"] + rank["scratch_bytes"] + args.kv_tokens * rank["kv_bytes_per_token"]
        for rank in llm.plan()["ranks"]
    )
    roll_out(llm, args.kv_tokens // PROMPT_TOKENS, PROMPT_TOKENS)
    awake = resident_mib()
    llm.sleep(level=2)
    returned = awake - resident_mib()
    result = {"held_mib": held / MIB, "returned_mib": returned, "share": returned * MIB / held}

    for cycle in range(1, args.cycles + 1):
        llm.wake_up()
        llm.update_weights(tensors)
        roll_out(llm, 1, 4)
        llm.sleep(level=2)
        if cycle in (2, args.cycles):
            result[f"cycle_{cycle}_mib"] = resident_mib()
    return result


def weights_mib(model: str, tp: int, dp: int) -> Figures:
    """The weights take what sleep gives back for them, once each replica has read them."""
    before = resident_mib()
    with LLM(
        model, load_format="dummy", max_num_seqs=8, tensor_parallel_size=tp, data_parallel_size=dp
    ) as llm:
        llm.weights_digest()
        engine = resident_mib() - before
        llm.sleep(level=2, tags=["kv_cache"])
        awake = resident_mib()
        llm.sleep(level=2, tags=["weights"])
        return {"weights_mib": awake - resident_mib(), "engine_mib": engine}


def measure_sharing(tp: int, args: argparse.Namespace) -> Figures:
    one, many = (weights_mib(args.model, tp, dp) for dp in (1, args.dp))
    ratios = {name.replace("mib", "over_dp1"): many[name] / one[name] for name in one}
    return {"dp": args.dp} | many | ratios


MEASURES = {"speed": measure_speed, "memory": measure_memory}


def measure_cycle(tp: int, args: argparse.Namespace) -> Figures:
    tensors = random_tensors(args.model)
    with LLM(args.model, tensor_parallel_size=tp, load_format="dummy", max_num_seqs=8) as llm:
        return MEASURES[args.measure](llm, tensors, args)


def main() -> None:
    parser = argument_parser(__doc__, rounds=7)
    parser.add_argument("measure", choices=[*MEASURES, "share"])
    parser.add_argument("model", help="a folder or hub name; only its config.json is read")
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--dp", type=int, default=4, help="for share")
    parser.add_argument("--cycles", type=int, default=100)
    parser.add_argument("--kv-tokens", type=int, default=2048, help="filled before the first sleep")
    args = parser.parse_args()

    for tp in args.tp:
        figures = measure_sharing(tp, args) if args.measure == "share" else measure_cycle(tp, args)
        rounded = {name: round(value, 3) for name, value in figures.items()}
        print(json.dumps({"tp": tp} | rounded), flush=True)


if __name__ == "__main__":
    main()
