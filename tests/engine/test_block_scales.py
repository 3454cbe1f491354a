"""FP8 and MXFP4. An engine must have the bits of a plain one that holds the dequantised weights."""

import random
import shutil

import pytest
import torch
import transformers
from support import aligned
from support.cli import lockstep, plan
from support.kernel_sets import BEST_KERNEL_SET
from support.layouts import Layout, check_layouts
from support.llm import PROMPTS, bits
from support.quantized import FP8, MODELS, read_tensors, write_tensors
from support.reference import errors, run_tiny
from support.tiny_adapters import adapt
from support.tiny_models import ANY_WIDTH, edit_config, load_model

import lockstep as package
from lockstep import LLM, InvalidArgument, ModelError, digest

RAGGED = [name for name in MODELS if name != "whole-blocks"]
UP = "model.layers.0.mlp.up_proj.weight"
SCALES = f"{UP}_scale_inv"


def identity(llm):
    return llm.weights_digest(), bits(llm)


def identity_of(folder, **options):
    with LLM(folder, **options) as llm:
        return identity(llm)


@pytest.mark.parametrize("name", ["whole-blocks", "gpt-oss"])
def test_float32_is_within_1e_4_of_transformers_own_dequantisation(name, quantized):
    folder = quantized(name).published
    kind = transformers.Mxfp4Config if name == "gpt-oss" else transformers.FineGrainedFP8Config
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=kind(dequantize=True), **ANY_WIDTH
    )
    worst = errors(model.float(), run_tiny(folder, "--dtype", "float32")).max()
    print(f"{name}: largest error {worst:.1e}")
    assert worst < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", RAGGED)
def test_every_way_to_quantise_gives_the_dequantised_model(name, dtype, quantized):
    model = quantized(name)
    options = {"dtype": dtype} | ({"speculative_method": "mtp"} if name == "latent" else {})
    wanted = identity_of(model.dequantized, **options)
    tensors = read_tensors(model.original)
    assert digest(tensors, dtype, model.config) == wanted[0] != digest(tensors, dtype)
    if name != "skipping":
        method = model.config["quant_method"]
        assert digest(tensors, dtype, method) == wanted[0]
        assert identity_of(model.original, quantization=method, tp=2, **options) == wanted

    shares = {"etp": 3} if name in ("latent", "gpt-oss") else {}
    with LLM(model.published, tp=3, **shares, **options) as llm:
        assert identity(llm) == wanted
        llm.sleep(level=2)
        llm.update_weights(tensors)
        llm.wake_up()
        assert identity(llm) == wanted


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "latent" else pytest.mark.long) for name in RAGGED],
)
def test_the_bits_are_the_same_on_every_layout(name, quantized, tmp_path):
    layouts = [
        Layout(threads=3, chunk=7, eager=True),
        Layout(pp=2),
        Layout(tp=3, cramped=True, platform="strict"),
    ]
    if name in ("latent", "gpt-oss"):
        layouts.append(Layout(tp=2, dp=2, etp=2, eplb_interval=5, redundant_experts=2))
    check_layouts(quantized(name).published, "bfloat16", BEST_KERNEL_SET, layouts, tmp_path)


def test_every_bfloat16_gets_the_code_that_torch_gives_it():
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    values = values[values.abs() <= 448]
    # Each block has 448, so its scale is 1.
    matrix = torch.nn.functional.pad(values, (0, -len(values) % 127)).view(-1, 127)
    matrix = torch.nn.functional.pad(matrix, (0, 1), value=448)
    wanted = {UP: matrix.to(torch.float8_e4m3fn).float()}
    assert digest({UP: matrix}, quantization=FP8 | {"scale_fmt": "ue8m0"}) == digest(wanted)


def test_a_folder_of_either_kind_updates_an_engine_of_either_kind(quantized):
    model = quantized("latent")
    wanted = identity_of(model.dequantized)
    for start, update in [(model.published, model.original), (model.original, model.published)]:
        with LLM(start, load_format="dummy", pp=2) as llm:
            llm.update_weights_from_disk(update)
            assert identity(llm) == wanted


def test_fused_experts_may_be_in_fp8(quantized, tmp_path):
    model = quantized("whole-blocks")
    shutil.copytree(model.published, tmp_path, dirs_exist_ok=True)
    tensors = read_tensors(tmp_path)
    block = "model.layers.1.mlp.experts"
    for fused, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        for ending in ("", "_scale_inv"):
            names = [
                [f"{block}.{i}.{part}_proj.weight{ending}" for part in parts] for i in range(4)
            ]
            experts = [torch.cat([tensors.pop(name) for name in own]) for own in names]
            tensors[f"{block}.{fused}{ending}"] = torch.stack(experts)
    write_tensors(tmp_path, tensors)
    assert identity_of(tmp_path, tp=2, etp=2) == identity_of(model.dequantized)


@pytest.mark.parametrize("name", ["stacked", "latent"])
def test_an_update_may_bring_codes_and_scales(name, quantized):
    model = quantized(name)
    wanted = identity_of(model.dequantized)
    tensors = read_tensors(model.published)
    # One at a time, in any order, and lying by columns.
    pairs = [(key, value.t().contiguous().t()) for key, value in tensors.items()]
    random.Random(1).shuffle(pairs)
    with LLM(model.original, quantization="fp8", load_format="dummy", tp=2, pp=2) as llm:
        for update in (tensors, iter(pairs)):
            llm.sleep(level=2)
            llm.update_weights(update)
            llm.wake_up()
            assert identity(llm) == wanted


def test_codes_that_cannot_be_taken_are_refused_and_nothing_is_lost(quantized):
    folder = quantized("dense").published
    tensors = read_tensors(folder)
    codes, scales = {UP: tensors[UP]}, {SCALES: tensors[SCALES]}
    nan = torch.full(tensors[UP].shape, torch.nan).to(torch.float8_e4m3fn)
    head = {"lm_head.weight": tensors["lm_head.weight"].to(torch.float8_e4m3fn)}
    with LLM(folder) as llm:
        before = identity(llm)
        for update, cause in [
            (codes, f"the update lacks {SCALES}"),
            (scales | {UP: tensors[UP].float()}, f"but not {UP} in FP8"),
            (scales | {UP: nan}, "holds NaN or infinity"),
            (codes | {SCALES: tensors[SCALES] * 1e40}, "holds NaN or infinity"),
            (codes | {SCALES: tensors[SCALES].t()}, r"the model's is \[3, 2\]"),
            (head, "the engine does not hold it so"),
            (
                {"model.layers.0.mlp.experts.down_proj_blocks": torch.ones(4, 1, 1, 16).byte()},
                "give the values that it was made from",
            ),
        ]:
            with pytest.raises(InvalidArgument, match=cause):
                llm.update_weights(update)
        assert identity(llm) == before


@pytest.mark.parametrize("name", ["skipping", "latent", "gpt-oss"])
def test_an_aligned_trainer_has_the_bits_and_the_gradients_of_the_dequantised_one(name, quantized):
    model = quantized(name)
    with LLM(model.published) as llm:
        samples = aligned.sample(llm, PROMPTS)
    trainer, plain = load_model(model.original), load_model(model.dequantized)
    package.align(trainer, quantization=model.config)
    package.align(plain)
    for one in (trainer, plain):
        aligned.assert_same_bits(one, samples).sum().backward()
    for own, other in zip(trainer.parameters(), plain.parameters(), strict=True):
        assert (own.grad - other.grad).norm() <= 0.02 * other.grad.norm()


def test_adapters_apply_to_a_quantised_base(quantized, tmp_path):
    model = quantized("dense")
    trainer = adapt(load_model(model.original), r=5, target_modules="all-linear")
    trainer.save_pretrained(tmp_path)
    with LLM(model.published, tp=2, lora_modules={"a": tmp_path}) as llm:
        samples = aligned.sample(llm, PROMPTS, lora_request="a")
        assert samples[0].logprobs.tolist() != aligned.sample(llm, PROMPTS)[0].logprobs.tolist()
    package.align(trainer, quantization="fp8")
    aligned.assert_same_bits(trainer, samples)


def test_resume_joins_no_rows_of_another_quantisation(quantized, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt_token_ids": [5]}\n')
    job = ["generate", "-m", quantized("dense").original, "--max-tokens", 2]
    job += ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    lockstep(*job, "--quantization", "fp8")
    assert "quantization was" in lockstep(*job, "--resume", status=2).stderr


def test_only_the_config_decides_the_size(quantized, tmp_path):
    shutil.copy(quantized("dense").published / "config.json", tmp_path)
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128}
    edit_config(tmp_path, lambda config: config.update(sizes))

    def weight_bytes(**changes):
        edit_config(tmp_path, lambda config: config["quantization_config"].update(changes))
        return plan(tmp_path)["ranks"][0]["weight_bytes"]

    assert 0.5 < weight_bytes() / weight_bytes(dequantize=True) < 0.51


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight_block_size": [64, 128]}, r"weight_block_size is \[64, 128\]"),
        ({"weight_block_size": None}, "weight_block_size is null"),
        ({"activation_scheme": "static"}, "activation_scheme is static"),
        ({"fmt": "e5m2"}, "fmt is e5m2"),
        ({"scale_fmt": "half"}, "scale_fmt is half"),
        ({"kv_cache_scheme": "fp8"}, "kv_cache_scheme is not supported"),
        ({"ignored_layers": ["(q|k)_proj"]}, "is a regular expression"),
        ({"ignored_layers": ["model.layers.0.mlp.experts.3.up_proj"]}, "exempt all together"),
        ({"quant_method": "mxfp4"}, "activation_scheme is not supported"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(change, cause, quantized, tmp_path):
    shutil.copy(quantized("dense").published / "config.json", tmp_path)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(change))
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    ("form", "method", "cause"),
    [("published", "int8", "it is in fp8"), ("original", "mxfp4", "only experts")],
)
def test_an_option_that_does_not_fit_the_model_is_refused(form, method, cause, quantized):
    with pytest.raises(InvalidArgument, match=cause):
        LLM(getattr(quantized("dense"), form), quantization=method)


def with_nan_code(tensors):
    tensors[UP].view(torch.uint8)[-1, -1] = 0xFF


def left_alone(tensors):
    tensors[UP] = tensors[UP].float()
    del tensors[SCALES]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (with_nan_code, "holds NaN or infinity"),
        (lambda tensors: tensors[SCALES].fill_(1e37), "holds NaN or infinity"),
        (lambda tensors: tensors.pop(SCALES), "lacks the scales"),
        (lambda tensors: tensors.update({SCALES: torch.ones(1)}), r"imply \[3, 2\]"),
        (left_alone, "add its module to modules_to_not_convert"),
    ],
)
def test_a_faulty_checkpoint_is_refused_and_nothing_is_lost(spoil, cause, quantized, tmp_path):
    folder = quantized("dense").published
    tensors = read_tensors(folder)
    spoil(tensors)
    write_tensors(tmp_path, tensors)
    with LLM(folder) as llm:
        before = identity(llm)
        with pytest.raises(ModelError, match=f"up_proj.weight.*{cause}"):
            llm.update_weights_from_disk(tmp_path)
        assert identity(llm) == before


@pytest.mark.parametrize(
    ("config", "saturated"),
    [(FP8 | {"scale_fmt": "ue8m0"}, 3.1e38), ({"quant_method": "mxfp4"}, 2.6e38)],
)
def test_the_largest_finite_weight_does_not_round_up_to_infinity(config, saturated):
    def digest_of(value):
        name = "model.layers.0.mlp.experts.0.down_proj.weight"
        return digest({name: torch.full((32, 32), value)}, quantization=config)

    assert digest_of(3.38e38) == digest_of(saturated) != digest_of(1e38)
