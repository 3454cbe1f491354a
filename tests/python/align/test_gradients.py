"""An aligned model's gradients, against those of transformers in float32."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from support import tiny_adapters, tiny_models
from support.paths import ROOT
from support.tiny_models import load_model, random_tokens

import lockstep
from lockstep._align import mixing

# Lengths on both sides of a power of two, since attention's backward pass groups them so.
LENGTHS = [70, 64, 40, 33, 9, 2] * 2
IDS = torch.tensor([random_tokens(max(LENGTHS), seed) for seed in range(len(LENGTHS))])
MASK = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
ADVANTAGES = torch.randn(IDS.shape, generator=torch.Generator().manual_seed(0)) * MASK
TEMPERATURE = 0.9
EXPERT_COUNTS = ["n_routed_experts", "num_experts", "num_local_experts"]


def gradients_of(model, logprobs, entropy, rows):
    loss = (logprobs * ADVANTAGES[rows, 1:] + 0.1 * entropy * MASK[rows, 1:]).sum()
    loss.backward()
    return {name: p.grad.float() for name, p in model.named_parameters() if p.requires_grad}


def stock_gradients(model, ids=IDS, rows=slice(None)):
    logits = model(ids[rows], MASK[rows]).logits[:, :-1].float() / TEMPERATURE
    distribution = torch.distributions.Categorical(logits=logits)
    return gradients_of(model, distribution.log_prob(ids[rows, 1:]), distribution.entropy(), rows)


def aligned_gradients(
    model, dtype, micro_batches=(slice(None),), ids=IDS, kv_cache_dtype="auto", **options
):
    lockstep.align(model, dtype=dtype, kv_cache_dtype=kv_cache_dtype)
    options |= {"temperature": TEMPERATURE, "entropy": True}
    for rows in micro_batches:
        found = lockstep.token_logprobs(model, ids[rows], MASK[rows], **options)
        gradients = gradients_of(model, found.logprobs[:, 1:], found.entropy[:, 1:], rows)
    return gradients


def errors(found, wanted):
    assert found.keys() == wanted.keys()
    # A key's bias has almost no gradient, so a relative error alone would be all noise.
    floor = 1e-3 * max(gradient.norm() for gradient in wanted.values())
    return {name: (found[name] - own).norm() / (own.norm() + floor) for name, own in wanted.items()}


def assert_equal_in_float32(model, reference=None, **options):
    wanted = stock_gradients(reference or copy.deepcopy(model))
    assert all(
        e < 1e-4 for e in errors(aligned_gradients(model, "float32", **options), wanted).values()
    )


@pytest.mark.parametrize("name", tiny_models.CONFIGS)
def test_in_float32_they_are_the_same(name, tiny):
    assert_equal_in_float32(load_model(tiny(name)))


def attend_to_fp8(module, query, key, value, *args, **kwargs):
    key, value = (x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach() for x in (key, value))
    return transformers.AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)


def test_they_pass_through_a_cache_in_fp8(tiny):
    transformers.AttentionInterface.register("fp8", attend_to_fp8)
    model = load_model(tiny("llama"), torch.bfloat16)
    plain, rounding = copy.deepcopy(model).float(), copy.deepcopy(model).float()
    rounding.set_attn_implementation("fp8")
    rows = slice(1)  # It has no padding, for which this attention gets no mask.
    found = aligned_gradients(model, "bfloat16", [rows], kv_cache_dtype="fp8")
    near, far = (errors(found, stock_gradients(one, rows=rows)) for one in (rounding, plain))
    assert sum(near.values()) < sum(far.values())
    assert max(near.values()) < 0.1


def assert_as_near_as_transformers(folder, draws=(IDS,), rows=slice(None)):
    """Compares each parameter's root-mean-square error over the draws of tokens."""
    # All three start from the same values, so only their arithmetic differs.
    model, ours, theirs = load_model(folder, torch.bfloat16), Counter(), Counter()
    tiny_parameters = ("A_log", "k_proj.bias")
    if len(draws) == 1 and any(name.endswith(tiny_parameters) for name in model.state_dict()):
        # Those have only a few elements, so one batch would compare only their luck.
        draws = [draws[0].roll(shift) for shift in range(6)]
    for ids in draws:
        wanted = stock_gradients(copy.deepcopy(model).float(), ids, rows)
        stock = stock_gradients(copy.deepcopy(model), ids, rows)
        own = aligned_gradients(copy.deepcopy(model), "bfloat16", [rows], ids)
        for total, found in ((theirs, stock), (ours, own)):
            total.update({name: float(e) ** 2 for name, e in errors(found, wanted).items()})
    ratios = {name: (ours[name] / theirs[name]) ** 0.5 for name in ours}
    print(f"our error over theirs: {min(ratios.values()):.2f} to {max(ratios.values()):.2f}")
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1.5} == {}


@pytest.mark.parametrize("name", tiny_models.DENSE)
def test_in_bfloat16_they_are_as_near_as_transformers_own(name, tiny):
    assert_as_near_as_transformers(tiny(name))


# In bfloat16, either trainer now and then sends a token to another expert than float32 does. One
# such token outweighs all other rounding, so a single batch would compare only their luck.
@pytest.mark.parametrize("name", tiny_models.MOE)
def test_the_same_of_experts_that_all_take_every_token(name, tmp_path):
    config = tiny_models.MOE[name][1]
    count = next(config[key] for key in EXPERT_COUNTS if key in config)
    groups = {"topk_group": config["n_group"]} if "n_group" in config else {}
    tiny_models.save_model(name, tmp_path, num_experts_per_tok=count, **groups)
    assert_as_near_as_transformers(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", tiny_models.MOE)
def test_the_same_of_routed_experts_over_many_batches(name, tiny):
    generator = torch.Generator().manual_seed(0)
    draws = torch.randint(tiny_models.VOCABULARY, (16, *IDS.shape), generator=generator)
    assert_as_near_as_transformers(tiny(name), draws)


@pytest.mark.long
def test_the_same_of_the_trained_model(default_model):
    text = (ROOT / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(default_model)(" ".join(text.split()))
    # A few outlying activations decide the error of a norm's gradient, so one batch is too few.
    draws = [torch.tensor(ids["input_ids"][start:][: IDS.numel()]) for start in (0, 300, 600, 900)]
    assert_as_near_as_transformers(default_model, [draw.view_as(IDS) for draw in draws], slice(2))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_with_checkpointing_accumulation_and_chunks(is_reentrant, tiny):
    model = load_model(tiny("deepseek-v3")).train()
    reference = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    halves = slice(5), slice(5, None)
    assert_equal_in_float32(model, reference, micro_batches=halves, chunk_tokens=50)


def test_checkpointing_keeps_only_each_layers_input(tiny):
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            lockstep.token_logprobs(model, IDS, MASK, chunk_tokens=50)
        return sum(sizes)

    model = load_model(tiny("llama")).train()
    lockstep.align(model)
    everything = saved_bytes(model)
    model.gradient_checkpointing_enable()
    assert saved_bytes(model) < everything / 4


@pytest.mark.parametrize(("name", "config"), [("llama-biases", "patterns"), ("phi3", "all-linear")])
def test_of_a_lora_adapter(name, config, tiny):
    adapted = tiny_adapters.adapt(load_model(tiny(name)), **tiny_adapters.CONFIGS[config])
    assert_equal_in_float32(adapted)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma2", "qwen3.5"])
def test_of_sequences_that_the_backward_pass_takes_in_many_pieces(name, tiny, monkeypatch):
    monkeypatch.setattr(mixing, "QUERIES_AT_ONCE", 16)
    monkeypatch.setattr(mixing, "DELTA_CHUNK", 16)
    assert_equal_in_float32(load_model(tiny(name)))


def test_a_clamp_cuts_the_gradient_where_it_cut_the_rounded_forward_pass(tiny):
    model = load_model(tiny("gpt-oss"))
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16().float()
    found = errors(aligned_gradients(model, "bfloat16"), aligned_gradients(rounded, "bfloat16"))
    assert max(found.values()) < 0.02


def test_of_the_distribution_that_was_drawn_from(tiny):
    """The likeliest token is scored, since a random one could seldom have been drawn."""
    model, ids = load_model(tiny("llama")), IDS[:, :20].clone()
    reference = copy.deepcopy(model)
    logits = reference(IDS[:, :19]).logits[:, -1] / TEMPERATURE
    ids[:, -1] = logits.argmax(-1)
    for warper in (transformers.TopKLogitsWarper(40), transformers.TopPLogitsWarper(0.7)):
        logits = warper(None, logits)
    finite = torch.distributions.Categorical(logits=logits.clamp(min=-1e4))
    (finite.log_prob(ids[:, -1]) + 3 * finite.entropy()).sum().backward()
    wanted = {name: p.grad for name, p in reference.named_parameters()}

    lockstep.align(model, dtype="float32")
    mask = torch.arange(20).expand_as(ids) == 19
    possible = torch.arange(logits.shape[1]).where(logits.isfinite(), -1)
    by_ids = {"sampling_mask": possible[:, None].expand(-1, 20, -1)}
    for options in ({"top_k": 40, "top_p": 0.7}, by_ids):
        model.zero_grad()
        options["entropy"] = True
        found = lockstep.token_logprobs(model, ids, mask=mask, temperature=TEMPERATURE, **options)
        (found.logprobs + 3 * found.entropy).sum().backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        assert all(error < 1e-4 for error in errors(gradients, wanted).values())
