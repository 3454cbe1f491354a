"""What replies carry for a trainer that is not aligned: routed experts and sampling masks."""

import base64

import numpy as np
import pytest
import torch
import transformers
from support.aligned import assert_same_bits, batch_of, sample
from support.paths import BUILD
from support.server import serving
from support.tiny_models import load_model, random_tokens

import lockstep
from lockstep import LLM, InvalidArgument, SamplingParams

SMALL = {"threads": 1, "max_model_len": 96}
ROUTED = SMALL | {"enable_return_routed_experts": True}
PROMPTS = [random_tokens(40, 0) + random_tokens(length, length) for length in (1, 9, 23)]
PARAMS = {"n": 3, "seed": 2, "max_tokens": 24, "ignore_eos": True}


def samples_of(llm, **params):
    outputs = llm.generate(PROMPTS, SamplingParams(**PARAMS | params), use_tqdm=False)
    return [(o.prompt_token_ids + own.token_ids, own) for o in outputs for own in o.outputs]


def routes_of(llm, **params):
    return [own.routed_experts.tolist() for _, own in samples_of(llm, **params)]


def chosen_by_transformers(model, ids):
    """[tokens, layers, top_k], each sorted."""
    chosen = np.zeros((len(ids), len(model.model.layers), model.config.num_experts_per_tok), int)

    def note(index):
        def hook(module, arguments):
            chosen[:, index] = arguments[1].sort().values

        return hook

    layers = [
        (i, getattr(layer.mlp, "experts", None)) for i, layer in enumerate(model.model.layers)
    ]
    hooks = [experts.register_forward_pre_hook(note(i)) for i, experts in layers if experts]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return chosen


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-moe-sparse"])
def test_the_experts_are_those_that_transformers_chooses(name, tiny):
    model = load_model(tiny(name))
    with LLM(tiny(name), dtype="float32", **ROUTED) as llm:
        for ids, own in samples_of(llm, return_routed_experts=True):
            assert (np.sort(own.routed_experts) == chosen_by_transformers(model, ids[:-1])).all()
        [(ids, own), *_] = samples_of(
            llm, return_routed_experts=True, max_tokens=0, prompt_logprobs=0
        )
        assert (np.sort(own.routed_experts) == chosen_by_transformers(model, ids[:-1])).all()


CRAMPED = {"kv_cache_tokens": 160, "max_num_batched_tokens": 24}


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2},
        {"data_parallel_size": 2},
        {"speculative_method": "ngram"},
        {"platform": "strict"},  # It runs ahead, as a GPU does.
    ],
)
def test_they_are_the_same_from_the_cache_and_after_preemption(layout, tiny, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    asking = {"return_routed_experts": True, "temperature": 0.3}
    with LLM(tiny("deepseek-v3"), enable_prefix_caching=False, **ROUTED) as llm:
        wanted = routes_of(llm, **asking)
    with LLM(tiny("deepseek-v3"), **ROUTED | CRAMPED | layout) as llm:
        samples_of(llm)  # Requests that do not ask fill the cache.
        assert routes_of(llm, **asking) == wanted
        assert llm.stats()["cached_tokens"] > 0 and llm.stats()["preemptions"] > 0


def test_keeping_them_changes_no_output_on_the_cuda_emulator(tiny, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    model, params = load_model(tiny("qwen3-moe")), {"n": 1, "max_tokens": 3, "logprobs": 0}
    with LLM(tiny("qwen3-moe"), platform="cuda-emulator", **SMALL) as llm:
        plain = samples_of(llm, **params)
    with LLM(tiny("qwen3-moe"), platform="cuda-emulator", **ROUTED) as llm:
        routed = samples_of(llm, return_routed_experts=True, **params)
    assert [own.logprobs for _, own in routed] == [own.logprobs for _, own in plain]
    for ids, own in routed:  # bfloat16 turns a few near ties.
        assert (np.sort(own.routed_experts) == chosen_by_transformers(model, ids[:-1])).mean() > 0.9


@pytest.mark.parametrize("shape", [{"top_k": 5}, {"top_p": 0.5}, {"top_k": 40, "top_p": 0.8}])
def test_the_mask_is_what_transformers_leaves(shape, tiny):
    model = load_model(tiny("llama"))
    warpers = {"top_k": transformers.TopKLogitsWarper, "top_p": transformers.TopPLogitsWarper}
    with LLM(tiny("llama"), dtype="float32", **SMALL) as llm:
        plain = samples_of(llm, n=1, **shape)
        masked = samples_of(llm, n=1, return_sampling_mask=True, **shape)
        greedy = samples_of(llm, n=1, return_sampling_mask=True, temperature=0, **shape)
    assert [ids for ids, _ in masked] == [ids for ids, _ in plain]
    assert all(own.sampling_mask == [[token] for token in own.token_ids] for _, own in greedy)
    for ids, own in masked:
        logits = model(torch.tensor([ids[:-1]])).logits[0, -len(own.token_ids) :]
        for name, value in shape.items():
            logits = warpers[name](value)(None, logits)
        assert own.sampling_mask == [row.isfinite().nonzero()[:, 0].tolist() for row in logits]


@pytest.mark.parametrize("platform", ["cpu", "cuda-emulator"])
def test_an_aligned_trainer_gets_the_same_bits_from_the_mask(platform, tiny, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    shape = {"temperature": 0.8, "top_k": 60, "top_p": 0.7}
    with LLM(tiny("llama"), platform=platform, logprobs_mode="processed_logprobs", **SMALL) as llm:
        samples = sample(llm, PROMPTS[:2], return_sampling_mask=True, **shape)
    masks = [torch.tensor(ids + [-1] * (60 - len(ids))) for s in samples for ids in s.masks]
    is_sampled = batch_of(samples)["mask"]
    allowed = torch.full((*is_sampled.shape, 60), -1).index_put((is_sampled,), torch.stack(masks))
    model = load_model(tiny("llama"))
    lockstep.align(model, platform=platform)
    assert_same_bits(model, samples, temperature=0.8, sampling_mask=allowed)


def test_the_server_sends_them_as_sglang_does(tiny):
    settings = {"max_new_tokens": 5, "sampling_seed": 2, "top_k": 4, "ignore_eos": True}
    asking = {"return_routed_experts": True, "return_sampling_mask": True}
    with LLM(tiny("deepseek-v3"), **ROUTED) as llm:
        [(_, wanted), *_] = samples_of(llm, n=1, max_tokens=5, top_k=4, **asking)
    with serving(tiny("deepseek-v3"), "--enable-return-routed-experts") as server:
        reply = server.client.generate(None, settings, PROMPTS[0], **asking)["meta_info"]
    ids = np.frombuffer(base64.b64decode(reply["routed_experts"], validate=True), np.int32)
    assert ids.reshape(len(PROMPTS[0]) + 4, 3, 4).tolist() == wanted.routed_experts.tolist()
    assert reply["output_token_sampling_mask"] == wanted.sampling_mask


def test_what_cannot_be_given_is_refused(tiny):
    with pytest.raises(InvalidArgument, match="needs a model with experts"):
        LLM(tiny("llama"), **ROUTED)
    with LLM(tiny("deepseek-v3"), **SMALL) as llm:
        with pytest.raises(InvalidArgument, match="enable_return_routed_experts"):
            samples_of(llm, return_routed_experts=True)
        with pytest.raises(InvalidArgument, match="processed_logprobs"):
            samples_of(llm, return_sampling_mask=True, logprobs=0)
