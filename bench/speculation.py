"""Measures the default speculation, `auto`, against none, on a trained model.

Each case starts a new engine for each method, so a first epoch's time includes what `auto` needs to
learn. The two take turns batch by batch, and must give the same tokens and log-probabilities. A
second epoch has the prompts of an untimed first one, after a small random step. As in training,
that step is too small to change most of the weights once they are rounded to bfloat16.
"""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from harness.report import describe_machine, table
from harness.rounds import argument_parser, medians, positive, seconds
from safetensors.torch import load_file

from lockstep import LLM, RequestOutput, SamplingParams

METHODS = ("none", "auto")
COUNTERS = ("steps", "computed_tokens", "generated_tokens", "accepted_drafts", "rejected_drafts")
QUESTIONS = [
    "A train has 8 carriages of 46 seats, and 59 seats are empty. How many people are seated?",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Why are there two high tides a day?",
    "Write a short story about a lighthouse keeper.",
    "Solve 3x + 7 = 25 step by step, and check the result.",
    "Write a Python function that counts the words in a file.",
    "Compare travelling by train with travelling by car.",
    "A shop sells pens at 3 for $2. What do 27 pens cost? Think step by step.",
]


@dataclass(frozen=True)
class Case:
    batches: int
    prompts: int  # In each batch.
    n: int
    max_tokens: int
    temperature: float = 1.0
    earlier_seed: int | None = None  # That of a first epoch. The timed one has the seed 0.


CASES = {
    "A full batch of 64": Case(1, 8, 8, 64),
    "16 samples": Case(2, 2, 8, 96),
    "4 samples": Case(3, 1, 4, 128),
    "One greedy sample": Case(4, 1, 1, 128, temperature=0),
    "4 samples, second epoch, new seeds": Case(3, 1, 4, 128, earlier_seed=100),
    "4 samples, second epoch, same seeds": Case(3, 1, 4, 128, earlier_seed=0),
}


def changed_weights(folder: Path, size: float) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return {
        name: (weight.float() * (1 + size * torch.randn(weight.shape))).to(weight.dtype)
        for file in sorted(folder.glob("*.safetensors"))
        for name, weight in load_file(file).items()
    }


def roll_out(llm: LLM, case: Case, batches: range, seed: int) -> list[RequestOutput]:
    questions = QUESTIONS[batches.start * case.prompts : batches.stop * case.prompts]
    params = SamplingParams(
        n=case.n, max_tokens=case.max_tokens, temperature=case.temperature, seed=seed, logprobs=0
    )
    chats = [[{"role": "user", "content": question}] for question in questions]
    return llm.chat(chats, params, use_tqdm=False)


def time_batch(engines: dict[str, LLM], case: Case, batch: int, first: int) -> dict[str, float]:
    outputs: dict[str, list[RequestOutput]] = {}

    def run(method: str) -> None:
        outputs[method] = roll_out(engines[method], case, range(batch, batch + 1), seed=0)

    times = {method: seconds(partial(run, method)) for method in METHODS[first:] + METHODS[:first]}
    if [one.outputs for one in outputs["auto"]] != [one.outputs for one in outputs["none"]]:
        raise SystemExit("speculation changed an output")
    return times


def measure(
    model: str, case: Case, update: dict[str, torch.Tensor], turn: int
) -> dict[str, dict[str, float]]:
    """The seconds and the counters of each method."""
    with ExitStack() as stack:
        engines = {one: stack.enter_context(LLM(model, speculative_method=one)) for one in METHODS}
        for llm in engines.values():
            llm.generate("Warm up.", SamplingParams(max_tokens=2), use_tqdm=False)
            if case.earlier_seed is not None:
                roll_out(llm, case, range(case.batches), case.earlier_seed)
                llm.update_weights(update)
        before = {method: llm.stats() for method, llm in engines.items()}
        times = [time_batch(engines, case, i, (turn + i) % 2) for i in range(case.batches)]
        return {
            method: {name: llm.stats()[name] - before[method][name] for name in COUNTERS}
            | {"seconds": sum(one[method] for one in times)}
            for method, llm in engines.items()
        }


def ratios(none: dict[str, float], auto: dict[str, float]) -> dict[str, float]:
    drafts = auto["accepted_drafts"] + auto["rejected_drafts"]
    return {
        "Time": auto["seconds"] / none["seconds"],
        "Steps": auto["steps"] / none["steps"],
        "Rows": auto["computed_tokens"] / none["computed_tokens"],
        "Drafts per token": drafts / auto["generated_tokens"],
        "Right drafts per token": auto["accepted_drafts"] / auto["generated_tokens"],
    }


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--max-tokens", type=positive, help="in place of each case's own")
    parser.add_argument(
        "--update", type=float, default=0.002, help="the deviation of each weight's relative change"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with LLM(args.model) as llm:
        folder = llm.plan()["model_path"]
    update = changed_weights(Path(folder), args.update)

    def figures_of(case: Case) -> dict[str, float]:
        turns = iter(range(args.rounds))
        sized = replace(case, max_tokens=args.max_tokens or case.max_tokens)
        return medians(lambda: ratios(**measure(folder, sized, update, next(turns))), args.rounds)

    figures = {name: figures_of(case) for name, case in CASES.items() if args.only in name}
    if not figures:
        raise SystemExit(f"no case's name contains {args.only}")
    print("Time, steps and rows are with `auto` over without, as medians of each round's ratio.\n")
    header = [describe_machine(), *next(iter(figures.values()))]
    print(table(header, ([name, *row.values()] for name, row in figures.items())))


if __name__ == "__main__":
    main()
