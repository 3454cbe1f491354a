"""--quantization int8, and the quality of each method. Run with -s to see the perplexities."""

import math
from pydoc_data.topics import topics

import pytest
import torch
from support.cli import generate
from support.kernel_sets import KERNEL_SETS
from support.layouts import Layout, check_layouts
from support.paths import LONG
from support.reference import errors, run_tiny
from support.tiny_models import save_model

INT8 = ("--quantization", "int8")

DENSE_LAYOUTS = [
    Layout(threads=3, chunk=7, eager=True),
    Layout(tp=3, cramped=True, platform="strict"),
]
EXPERT_LAYOUTS = [Layout(tp=2, dp=2, etp=2, eplb_interval=5, redundant_experts=2)]


@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize(
    ("name", "layouts"), [("llama", DENSE_LAYOUTS), ("deepseek-v3", EXPERT_LAYOUTS)]
)
def test_the_bits_are_the_same_on_every_layout(name, layouts, kernel_set, tiny, tmp_path):
    check_layouts(tiny(name), "bfloat16", kernel_set, layouts, tmp_path, flags=INT8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "granite-moe"])
def test_a_tiny_model_is_near_transformers_but_not_the_same(name, dtype, tmp_path):
    model = save_model(name, tmp_path)
    exact = errors(model, run_tiny(tmp_path, "--dtype", dtype)).mean()
    quantized = errors(model, run_tiny(tmp_path, "--dtype", dtype, *INT8)).mean()
    assert exact < quantized < 0.05


@pytest.mark.parametrize("method", ["quantization=int8", "quantization=fp8", "kv-cache-dtype=fp8"])
def test_perplexity_stays_within_two_percent(method, default_model):
    # Python's reference manual is prose that we didn't write, and that every installation has.
    texts = [text[:2000] for _, text in sorted(topics.items()) if len(text) > 2000]
    rows = [{"prompt": text} for text in texts[: None if LONG else 3]]

    def logprobs(*flags):
        scored = generate(
            rows, "-m", default_model, "--max-tokens", 0, "--prompt-logprobs", 0, *flags
        )
        return torch.tensor([value for row in scored for value in row["prompt_logprobs"][1:]])

    exact, quantized = logprobs(), logprobs(f"--{method}")
    before, after = math.exp(-exact.mean()), math.exp(-quantized.mean())
    gap = (exact - quantized).abs().mean()
    print(
        f"{method}, {len(exact)} tokens: perplexity {before:.3f} to {after:.3f}, mean gap {gap:.4f}"
    )
    assert abs(after / before - 1) < 0.02
