"""Measures how far a trainer's log-probabilities are from those that the engine sampled with."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from harness.chart import save
from harness.programs import BENCH
from harness.report import report
from matplotlib.figure import Figure

import lockstep

TRAINERS = {
    "transformers in bfloat16": (torch.bfloat16, False),
    "transformers in float32": (torch.float32, False),
    "after lockstep.align": (torch.bfloat16, True),
}


def gaps_of(model: Any, outputs: list[Any], is_aligned: bool) -> torch.Tensor:
    gaps = []
    for output in outputs:
        [sample] = output.outputs
        ids = torch.tensor([output.prompt_token_ids + sample.token_ids])
        if is_aligned:
            scores = lockstep.token_logprobs(model, ids).logprobs[0]
        else:
            scores = model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])
        sampled = [
            at[token].logprob for token, at in zip(sample.token_ids, sample.logprobs, strict=True)
        ]
        gaps.append((scores.flatten()[-len(sampled) :] - torch.tensor(sampled)).abs())
    return torch.cat(gaps)


def draw(gaps: dict[str, torch.Tensor], path: Path) -> None:
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    panels = figure.subplots(1, len(gaps), sharey=True)
    for (name, own), panel in zip(gaps.items(), panels, strict=True):
        panel.plot(own, linewidth=0.8)
        panel.set(title=name, xlabel="Sampled token")
    panels[0].set_ylabel("Gap in log-probability")
    save(figure, path)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chart", type=Path, nargs="?", const=BENCH.parent / "docs/gap.svg")
    args = parser.parse_args()

    lines = (BENCH.parent / "examples/prompts.jsonl").read_text().splitlines()
    chats = [json.loads(line)["messages"] for line in lines[:4]]
    params = lockstep.SamplingParams(max_tokens=64, ignore_eos=True, logprobs=0, seed=0)
    with lockstep.LLM(args.model) as llm:
        outputs = llm.chat(chats, params, use_tqdm=False)
    gaps = {}
    figures: dict[str, float] = {}
    for name, (dtype, is_aligned) in TRAINERS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        lockstep.align(model, enabled=is_aligned)
        own = gaps[name] = gaps_of(model, outputs, is_aligned)
        figures |= {f"Mean gap x 1000, {name}": float(own.mean()) * 1e3}
        figures |= {f"Largest gap x 1000, {name}": float(own.max()) * 1e3}
    report(figures)
    if args.chart:
        draw(gaps, args.chart)


if __name__ == "__main__":
    main()
