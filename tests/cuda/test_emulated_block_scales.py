"""FP8 and MXFP4 in whole engines on the emulator. The conformance suite has their kernels."""

import pytest
from support.platforms import rollouts, start
from support.quantized import read_tensors

import lockstep

PROMPTS = [[5, 9, 33, 7]]
PARAMS = lockstep.SamplingParams(seed=1, max_tokens=2, logprobs=0, prompt_logprobs=0)


def identity(llm):
    return llm.weights_digest(), rollouts(llm, PROMPTS, PARAMS)


@pytest.mark.parametrize(
    "name", [pytest.param("stacked", marks=pytest.mark.long), "latent", "gpt-oss"]
)
def test_an_engine_has_the_bits_of_the_dequantised_model(name, quantized, emulator):
    model = quantized(name)
    with start(model.dequantized, "cuda-emulator", dtype="bfloat16") as llm:
        wanted = identity(llm)
    shares = {} if name == "stacked" else {"etp": 2}
    with start(model.published, "cuda-emulator", dtype="bfloat16", tp=2, **shares) as llm:
        assert identity(llm) == wanted
        for folder in [model.original] + [model.published] * (name != "gpt-oss"):
            llm.sleep(level=2)
            llm.update_weights(read_tensors(folder))
            llm.wake_up()
            assert identity(llm) == wanted
