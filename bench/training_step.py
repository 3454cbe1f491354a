"""Compares a training step of an aligned model with one of stock transformers: time and memory.

A step is a forward pass, the tokens' log-probabilities, a backward pass and AdamW. Each contender
runs in a process of its own, so that its peak memory is its own.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from harness.programs import BENCH, output_of, process_kilobytes
from harness.report import report
from harness.rounds import Figures, argument_parser, medians, seconds

# By name: the parameters' dtype, and whether the model is aligned.
CONTENDERS = {
    "aligned": ("bfloat16", True),
    "bfloat16": ("bfloat16", False),
    "float32": ("float32", False),
}


def measure(name: str, shape: Path, sequences: int, tokens: int) -> Figures:
    import torch
    import transformers

    import lockstep

    dtype, is_aligned = CONTENDERS[name]
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.from_pretrained(shape), dtype=dtype).train()
    if is_aligned:
        lockstep.align(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(ids: torch.Tensor) -> None:
        if is_aligned:
            loss: Any = -lockstep.token_logprobs(model, ids).logprobs[:, 1:].mean()
        else:
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    ids = torch.randint(model.config.vocab_size, (sequences, tokens))
    step(ids[:1, :4])  # The optimiser makes its state.
    taken = seconds(lambda: step(ids))
    return {f"{name}, s": taken, f"{name}, MB": process_kilobytes(os.getpid(), "VmHWM") / 1e3}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/smollm2-135m")
    parser.add_argument("--sequences", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--peers", nargs="+", choices=list(CONTENDERS)[1:], default=["bfloat16"])
    parser.add_argument("--only", choices=CONTENDERS, help="measure one step in this process")
    args = parser.parse_args()
    if args.only:
        return print(json.dumps(measure(args.only, args.shape, args.sequences, args.tokens)))

    def one_round() -> Figures:
        figures: Figures = {}
        for name in ("aligned", *args.peers):
            figures |= json.loads(output_of([sys.executable, *sys.argv, "--only", name]))
        return figures

    figures = medians(one_round, args.rounds)
    for peer in args.peers:
        for unit, what in (("s", "Time"), ("MB", "Peak memory")):
            ratio = figures[f"aligned, {unit}"] / figures[f"{peer}, {unit}"]
            figures[f"{what} over stock {peer}'s"] = ratio
    report(figures)


if __name__ == "__main__":
    main()
