"""Measures the torch plugin on a GPU: the rollout job, an update, sleep, and the error in float32.

python bench/torch_device.py bench/shapes/qwen2.5-0.5b
"""

from functools import partial
from typing import Any

import torch
import transformers
from harness.gpu import seconds, used_bytes
from harness.report import table
from harness.rounds import Figures, argument_parser, medians

from lockstep import LLM, SamplingParams

MIB = 2**20
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 64, 128, 128
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}


def compare_rollouts(llm: LLM, model: Any, rounds: int) -> Figures:
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **SAMPLING)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def one_round() -> Figures:
        prompts = torch.randint(model.config.vocab_size, (PROMPTS, PROMPT_TOKENS), device="cuda")
        inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
        settings = {"do_sample": True, "top_k": 0, **lengths, **SAMPLING}
        return {
            "Lockstep": seconds(lambda: llm.generate(prompts.tolist(), params, use_tqdm=False)),
            "transformers": seconds(lambda: model.generate(**inputs, **settings)),
        }

    times = medians(one_round, rounds, warm_up=True)
    return {f"{name}, tokens/s": PROMPTS * NEW_TOKENS / taken for name, taken in times.items()}


def measure_cycle(llm: LLM, tensors: dict[str, torch.Tensor], rounds: int) -> Figures:
    on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
    figures = medians(
        lambda: {
            "An update from the device, s": seconds(lambda: llm.update_weights(tensors)),
            "An update from the host, s": seconds(lambda: llm.update_weights(on_host)),
        },
        rounds,
    )
    for level in (1, 2):
        figures[f"Sleep at level {level}, s"] = seconds(partial(llm.sleep, level))
        figures[f"MiB in use at level {level}"] = used_bytes() / MIB
        figures[f"Waking from level {level}, s"] = seconds(llm.wake_up)
    return figures


def compare_float32(shape: str, model: Any) -> Figures:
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
    return {"Largest gap to the CPU's float32 log-probabilities, in 1e-6": float(gaps.max()) * 1e6}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("shape", help="a folder with a config.json")
    args = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(args.shape)
    models: Any = transformers.AutoModelForCausalLM  # Its from_config() has no types.
    with torch.device("cuda"):
        model = models.from_config(config, dtype=torch.bfloat16).eval()
    model.generate(torch.ones(1, 1, dtype=torch.long, device="cuda"), max_new_tokens=1)
    figures = {"MiB in use before the engine": used_bytes() / MIB}
    with LLM(args.shape, platform="torch:cuda", load_format="dummy") as llm:
        figures |= compare_rollouts(llm, model, args.rounds)
        figures["MiB in use awake"] = used_bytes() / MIB
        figures |= measure_cycle(llm, model.state_dict(), args.rounds)
    figures |= compare_float32(args.shape, model)
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(table([machine, "Measured"], figures.items()))


if __name__ == "__main__":
    main()
