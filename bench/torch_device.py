"""Measures the torch plugin on a GPU: the rollout job, an update, sleep, and the error in float32.

python bench/torch_device.py bench/shapes/qwen2.5-0.5b
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from lockstep import LLM, SamplingParams

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 64, 128, 128
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}


def seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def used_mebibytes() -> int:
    """As the driver counts them, for the whole device."""
    free, total = torch.cuda.mem_get_info()
    return int(total - free) >> 20


def compare_rollouts(llm: LLM, model: Any, repeats: int) -> None:
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **SAMPLING)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def one_round() -> tuple[float, float]:
        prompts = torch.randint(model.config.vocab_size, (PROMPTS, PROMPT_TOKENS), device="cuda")
        inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
        return (
            seconds(lambda: llm.generate(prompts.tolist(), params, use_tqdm=False)),
            seconds(
                lambda: model.generate(**inputs, do_sample=True, top_k=0, **lengths, **SAMPLING)
            ),
        )

    one_round()
    rounds = [one_round() for _ in range(repeats)]
    ours, peer = (
        PROMPTS * NEW_TOKENS / statistics.median(side) for side in zip(*rounds, strict=True)
    )
    print(f"rollout: {ours:.0f} tokens/s, transformers {peer:.0f}, ratio {ours / peer:.2f}")


def measure_cycle(llm: LLM, tensors: dict[str, torch.Tensor], repeats: int) -> None:
    on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
    for place, given in (("device", tensors), ("host", on_host)):
        times = [seconds(lambda: llm.update_weights(given)) for _ in range(repeats)]  # noqa: B023
        print(f"update from the {place}: {statistics.median(times):.3f} s")
    for level in (1, 2):
        asleep = seconds(lambda: llm.sleep(level))  # noqa: B023
        used = used_mebibytes()
        awake = seconds(llm.wake_up)
        print(f"sleep {level}: {asleep:.3f} s, {used} MiB in use; waking: {awake:.3f} s")


def compare_float32(shape: str, model: Any) -> None:
    prompts = torch.randint(model.config.vocab_size, (8, PROMPT_TOKENS)).tolist()
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    options = {"load_format": "dummy", "dtype": "float32", "max_model_len": 2 * PROMPT_TOKENS}

    def scores(platform: str) -> torch.Tensor:
        with LLM(shape, platform=platform, **options) as llm:
            llm.update_weights(tensors)
            outputs: list[Any] = llm.generate(prompts, params, use_tqdm=False)
        rows = [row for output in outputs for row in output.prompt_logprobs[1:]]
        return torch.tensor([entry.logprob for row in rows for entry in row.values()])

    gaps = (scores("torch:cuda") - scores("cpu")).abs()
    print(f"float32: {len(gaps)} log-probabilities within {gaps.max():.1e} of the built-in's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder with a config.json")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(args.shape)
    models: Any = transformers.AutoModelForCausalLM  # Its from_config() has no types.
    with torch.device("cuda"):
        model = models.from_config(config, dtype=torch.bfloat16).eval()
    model.generate(torch.ones(1, 1, dtype=torch.long, device="cuda"), max_new_tokens=1)
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"before the engine: {used_mebibytes()} MiB in use")
    with LLM(args.shape, platform="torch:cuda", load_format="dummy") as llm:
        compare_rollouts(llm, model, args.repeats)
        print(f"awake: {used_mebibytes()} MiB in use")
        measure_cycle(llm, model.state_dict(), args.repeats)
    compare_float32(args.shape, model)


if __name__ == "__main__":
    main()
