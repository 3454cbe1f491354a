"""An aligned trainer's log-probabilities are the engine's, to the bit."""

import copy

import pytest
import torch
import transformers
from support import tiny_adapters, tiny_models
from support.aligned import assert_same_bits, batch_of, sample, score
from support.paths import BUILD, LONG
from support.tiny_models import load_model, random_tokens

import lockstep
from lockstep import LLM, LoRARequest

# One token, both sides of a block's edge, and more than a span of keys. Together they are more rows
# than an op takes at once.
PROMPTS = [random_tokens(length, length) for length in (1, 31, 33, 270)]
SMALL = {"threads": 1, "max_model_len": 320, "logprobs_mode": "temperature_logprobs"}
EACH_KIND = list(tiny_models.CONFIGS) if LONG else ["qwen3", "deepseek-v3"]


def aligned(folder, weights=torch.float32, **options):
    model = load_model(folder, weights).train()
    lockstep.align(model, **options)
    return model


def samples_of(folder, prompts=PROMPTS, sampling=None, **options):
    with LLM(folder, **SMALL | options) as llm:
        return sample(llm, prompts, **sampling or {})


def cached_and_preempted(folder, prompts, tp, **options):
    """The second round finds its prompts in the cache, which is too small for all the samples."""
    room = {"max_model_len": 96, "kv_cache_tokens": 160, "max_num_batched_tokens": 24}
    with LLM(folder, tensor_parallel_size=tp, **SMALL | room | options) as llm:
        samples = [s for seed in (1, 9) for s in sample(llm, prompts, seed=seed, max_tokens=30)]
        stats = llm.stats()
    assert stats["cached_tokens"] > 0 and stats["preemptions"] > 0
    return samples


@pytest.mark.parametrize("name", tiny_models.CONFIGS)
def test_every_family_in_any_batch(name, tiny):
    samples, model = samples_of(tiny(name), sampling={"temperature": 0.7}), aligned(tiny(name))
    for padding in ("right", "left", "packed"):
        assert_same_bits(model, samples, padding, temperature=0.7)
    assert_same_bits(model, samples[3:4], temperature=0.7, chunk_tokens=4)


@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("name", EACH_KIND)
def test_every_layout_with_cache_hits_and_preemption(name, tp, tiny):
    prompts = [PROMPTS[2] + PROMPTS[1][:length] for length in (2, 20, 29)]
    assert_same_bits(aligned(tiny(name)), cached_and_preempted(tiny(name), prompts, tp))


@pytest.mark.parametrize("name", EACH_KIND)
def test_a_cache_in_fp8(name, tiny):
    samples = samples_of(tiny(name), kv_cache_dtype="fp8")
    assert_same_bits(aligned(tiny(name), kv_cache_dtype="fp8"), samples)
    with pytest.raises(AssertionError):
        assert_same_bits(aligned(tiny(name)), samples)


@pytest.mark.parametrize("tp", [1, *(pytest.param(tp, marks=pytest.mark.long) for tp in (2, 3))])
def test_the_trained_model(tp, default_model):
    text = "The lighthouse keeper had not seen a ship for three weeks, and " * 3
    ids = transformers.AutoTokenizer.from_pretrained(default_model)(text)["input_ids"]
    if LONG:
        samples = cached_and_preempted(default_model, [ids, ids[:35], ids + ids[:20]], tp)
    else:
        samples = samples_of(default_model, [ids[:9]])
    assert_same_bits(aligned(default_model), samples, "left")


@pytest.mark.parametrize("name", EACH_KIND)
def test_the_cuda_platform_on_its_emulator(name, tiny, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    platform = {"platform": "cuda-emulator"}
    shape = {"temperature": 0.8, "top_p": 0.9}
    options = platform | {"logprobs_mode": "processed_logprobs", "tensor_parallel_size": 2}
    samples = samples_of(tiny(name), PROMPTS[:3], shape | {"max_tokens": 3}, **options)
    assert_same_bits(aligned(tiny(name), **platform), samples, "packed", **shape).sum().backward()


@pytest.mark.parametrize("name", EACH_KIND)
def test_however_the_trainer_is_set_up(name, tiny):
    samples = samples_of(tiny(name))
    assert_same_bits(aligned(tiny(name), torch.bfloat16), samples)
    model = aligned(tiny(name))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(model, samples)
    model.gradient_checkpointing_enable()
    assert_same_bits(copy.deepcopy(model), samples)
    exact = samples_of(tiny(name), dtype="float32")
    assert_same_bits(aligned(tiny(name), dtype="float32"), exact)


@pytest.mark.parametrize("shape", [{"top_k": 7}, {"top_p": 0.6}, {"min_p": 0.2, "top_k": 30}])
def test_the_distribution_that_was_drawn_from(shape, tiny):
    shape |= {"temperature": 1.3}
    samples = samples_of(tiny("llama"), sampling=shape, logprobs_mode="processed_logprobs")
    model = aligned(tiny("llama"))
    found = assert_same_bits(model, samples, **shape)
    assert (found > score(model, samples, temperature=1.3)).all()


def test_the_logits_are_those_that_were_scored(tiny):
    samples, model = samples_of(tiny("granite-moe")), aligned(tiny("granite-moe"))
    batch = batch_of(samples, "left")
    ids, mask = batch["input_ids"], batch.pop("mask")
    output = model(**batch, labels=ids.where(mask, -100))
    logprobs = output.logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    wanted = torch.cat([s.logprobs for s in samples])
    torch.testing.assert_close(logprobs[mask[:, 1:]], wanted, atol=2e-6, rtol=0)
    torch.testing.assert_close(output.loss, -wanted.mean())
    assert torch.equal(model(**batch, logits_to_keep=3).logits, output.logits[:, -3:])
    entropy = lockstep.token_logprobs(model, **batch, entropy=True, chunk_tokens=99).entropy
    reference = torch.distributions.Categorical(logits=output.logits[:, :-1]).entropy()
    torch.testing.assert_close(entropy[mask], reference[mask[:, 1:]])


@pytest.mark.parametrize("is_aligned_first", [True, False])
@pytest.mark.parametrize(("name", "config"), [("qwen3.5", "all-linear"), ("qwen3", "patterns")])
def test_a_lora_adapter(name, config, is_aligned_first, tiny, tmp_path):
    base = aligned(tiny(name)) if is_aligned_first else load_model(tiny(name))
    model = tiny_adapters.adapt(base, **tiny_adapters.CONFIGS[config]).train()
    if not is_aligned_first:
        lockstep.align(model)
    model.save_pretrained(tmp_path)
    with LLM(tiny(name), **SMALL) as llm:
        adapted = sample(llm, PROMPTS, LoRARequest("a", 1, str(tmp_path)))
        plain = sample(llm, PROMPTS)
    assert_same_bits(model, adapted)
    with model.disable_adapter():
        assert torch.equal(score(model, plain), torch.cat([s.logprobs for s in plain]))


def test_undoing_it_leaves_the_model_as_it_was(tiny):
    model, ids = load_model(tiny("llama")), torch.tensor([PROMPTS[1]])
    before, names = model(ids).logits, list(model.state_dict())
    lockstep.align(model)
    lockstep.align(model)
    assert not torch.equal(model(ids).logits, before) and list(model.state_dict()) == names
    lockstep.align(model, enabled=False)
    assert torch.equal(model(ids).logits, before)
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 33)
