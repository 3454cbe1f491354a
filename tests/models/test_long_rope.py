"""LongRoPE, whose factors max_model_len chooses."""

import pytest
import torch
from support.cli import generate, plan
from support.reference import errors
from support.tiny_models import edit_config, load_model, random_tokens, save_model

import lockstep

ORIGINAL = 64
SCORED = "--dtype float32 --logprobs 0 --prompt-logprobs 0 --max-tokens 4 --ignore-eos".split()


@pytest.fixture
def model(tmp_path):
    return save_model("phi4", tmp_path, original_max_position_embeddings=ORIGINAL)


def run(folder, length, *flags):
    rows = [{"prompt_token_ids": random_tokens(length, seed=0), "seed": 1}]
    return generate(rows, "-m", folder, *SCORED, *flags)


def test_by_default_every_sequence_has_the_factors_that_transformers_gives_it(model, tmp_path):
    assert plan(tmp_path)["max_model_len"] == ORIGINAL
    assert errors(model, run(tmp_path, ORIGINAL - 4)).max() < 1e-4


def test_a_longer_limit_takes_the_long_factors(model, tmp_path):
    assert errors(model, run(tmp_path, 200, "--max-model-len", 300)).max() < 1e-4
    assert errors(model, run(tmp_path, 40, "--max-model-len", 300)).max() > 1e-2


@pytest.mark.parametrize("older_name", ["su", "yarn"])
def test_the_published_spellings(older_name, model, tmp_path):
    def respell(config):
        rope = config["rope_scaling"] = config.pop("rope_parameters")
        config.update({key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor")})
        rope.pop("rope_type")
        rope["type"] = older_name

    edit_config(tmp_path, respell)
    assert errors(load_model(tmp_path), run(tmp_path, 50)).max() < 1e-4


def test_an_aligned_model_follows_the_same_limit(model, tmp_path):
    (row,) = run(tmp_path, 100, "--max-model-len", 300)
    tokens = torch.tensor([row["prompt_token_ids"]])
    lockstep.align(model, dtype="float32")
    with pytest.raises(lockstep.InvalidArgument, match=f"max_model_len is {ORIGINAL}"):
        lockstep.token_logprobs(model, tokens)
    lockstep.align(model, dtype="float32", max_model_len=300)
    ours = lockstep.token_logprobs(model, tokens).logprobs[0, 1:]
    assert torch.equal(ours, torch.tensor(row["prompt_logprobs"][1:]))
