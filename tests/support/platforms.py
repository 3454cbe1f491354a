"""Compares an engine on a plugin's platform with one on the built-in platform."""

from lockstep import LLM, SamplingParams

# Every token is below the smallest vocabulary. The longest takes two steps and three blocks.
PROMPTS = [[7], [5, 9, 33, 7], list(range(10, 43)), list(range(90, 10, -1))]
SMALL = {"dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 16}
PARAMS = SamplingParams(
    n=2, seed=7, top_p=0.9, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
)


def start(model, platform="cpu", **options):
    return LLM(model, platform=platform, **SMALL | {"threads": 1, "timeout": 60} | options)


def rollouts(llm, prompts=PROMPTS, params=PARAMS, **options):
    """Each prompt's tokens and then its samples', with their log-probabilities."""
    scored = []
    for output in llm.generate(prompts, params, use_tqdm=False, **options):
        scored += zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        for sample in output.outputs:
            scored += zip(sample.token_ids, sample.logprobs, strict=True)
    return [(token, found[token].logprob) for token, found in scored]


def rollouts_of(model, platform="cpu", **options):
    with start(model, platform, **options) as llm:
        return rollouts(llm)


def assert_close(found, wanted, label=None):
    """The same tokens, and log-probabilities within 1e-3."""
    assert [token for token, _ in found] == [token for token, _ in wanted]
    gap = max(abs(a - b) for (_, a), (_, b) in zip(found, wanted, strict=True))
    if label:
        print(f"{label}: {len(found)} log-probabilities within {gap:.1e}")
    assert gap < 1e-3
