"""The whole engine on the kernel set amx: under our emulator, unless the CPU has AMX."""

import json

import pytest
from support.cli import generate, lockstep
from support.kernel_sets import KERNEL_SETS, using
from support.paths import BUILD
from support.reference import errors, mean_error_of_transformers_in_bfloat16
from support.tiny_models import load_model, random_tokens

pytestmark = pytest.mark.skipif(
    "avx512" not in KERNEL_SETS, reason="amx needs AVX512-BF16 too, which is not emulated"
)

EMULATED = {"LD_PRELOAD": str(BUILD / "tests/cpu/libamx_emulator.so")}
AMX = EMULATED | using("amx")

# Each emulated instruction costs a signal, so the job is small.
ROWS = [{"prompt_token_ids": random_tokens(length, seed=length)} for length in (1, 30, 70)]
SAMPLING = "--logprobs=-1 --prompt-logprobs 0 --max-tokens 5 --ignore-eos --seed 1".split()
OTHER_LAYOUTS = [
    "--tp 2 --threads 1 --max-num-batched-tokens 23".split(),
    "--threads 2 --max-num-seqs 1 --enforce-eager".split(),
]


def run(model, *flags, env=AMX):
    return generate(ROWS, "-m", model, "--dtype", "bfloat16", *SAMPLING, *flags, env=env)


def test_it_is_used_only_when_it_is_asked_for():
    def chosen(env):
        return json.loads(lockstep("info", "--json", env=env).stdout)["kernel_set"]

    assert (chosen(EMULATED), chosen(AMX)) == ("avx512", "amx")


def test_it_is_as_near_to_float32_as_transformers_in_bfloat16(tiny):
    folder = tiny("qwen3")
    reference, rows = load_model(folder), run(folder)
    theirs = mean_error_of_transformers_in_bfloat16(folder, reference, rows)
    assert errors(reference, rows).mean() <= theirs


@pytest.mark.parametrize("flags", [(), ("--quantization", "int8")], ids=["plain", "int8"])
def test_the_bits_are_the_same_on_every_layout(flags, tiny):
    first = run(tiny("qwen3"), "--threads", 1, *flags)
    for layout in OTHER_LAYOUTS:
        assert run(tiny("qwen3"), *layout, *flags) == first, layout


def test_a_coded_matrix_has_the_bits_of_the_plain_one(quantized):
    model = quantized("dense")
    assert run(model.published, "--threads", 1) == run(model.dequantized, "--threads", 1)
