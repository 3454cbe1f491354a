"""Log-probabilities with LoRA adapters against peft. Run with -s to see the errors."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny_adapters
from support.cli import generate, lockstep
from support.kernel_sets import KERNEL_SETS, using
from support.paths import LONG
from support.reference import CONVERSATIONS, PROMPTS, errors
from support.tiny_adapters import adapt, load_adapted, save_adapters
from support.tiny_models import load_model, save_model

SCORED = "--logprobs 0 --prompt-logprobs 0 --max-tokens 12 --ignore-eos --seed 1".split()
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]


def run_mixed(rows, names, *args, **options):
    """Every row with every adapter and with none, in one batch. Returns the outputs by name."""
    names = [None, *names]
    mixed = [row | ({"lora": name} if name else {}) for row in rows for name in names]
    outputs = generate(mixed, *SCORED, *args, **options)
    return {name: outputs[first :: len(names)] for first, name in enumerate(names)}


def run_tiny(folder, names, *args, **options):
    rows = [{"prompt_token_ids": prompt} for prompt in PROMPTS[:3]]
    return run_mixed(rows, names, "-m", folder, *args, **options)


def check_against_peft(label, model, folder, outputs, bound):
    assert errors(model, outputs.pop(None)).max() < bound
    for name, rows in outputs.items():
        worst = errors(load_adapted(model, folder / name), rows).max()
        print(f"{label}, {name}: largest error {worst:.1e}")
        assert worst < bound
        assert errors(model, rows).max() > 0.1  # The adapter matters.


@pytest.mark.parametrize(
    "family",
    ["llama-biases", *(pytest.param(name, marks=pytest.mark.long) for name in ("llama", "qwen3"))],
)
def test_a_tiny_model_matches_with_every_kind_of_config(family, tmp_path):
    model = save_model(family, tmp_path)
    flags = ["--dtype", "float32", *save_adapters(model, tmp_path)]
    for kernel_set in KERNEL_SETS:
        outputs = run_tiny(tmp_path, tiny_adapters.CONFIGS, *flags, env=using(kernel_set))
        check_against_peft(f"{family}, {kernel_set}", model, tmp_path, outputs, 1e-4)


@pytest.mark.parametrize(
    ("family", "targets"), [("deepseek-v3", LATENT), ("granite-moe", tiny_adapters.ATTENTION)]
)
def test_a_mixture_of_experts_matches(family, targets, tmp_path):
    model = save_model(family, tmp_path)
    flags = save_adapters(model, tmp_path, {"a": {"r": 5, "target_modules": targets}})
    outputs = run_tiny(tmp_path, ["a"], "--dtype", "float32", "--tp", 2, *flags)
    check_against_peft(family, model, tmp_path, outputs, 1e-4)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((name, "all-linear") for name in ("phi3", "granite4", "olmo3", "gemma3", "qwen3.5")),
        ("qwen3-next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "shared_expert_gate"]),
        ("gpt-oss", tiny_adapters.ATTENTION),
    ],
    ids=str,
)
def test_modules_that_stack_or_gather_their_matrices_match(family, targets, tmp_path):
    model = save_model(family, tmp_path)
    flags = save_adapters(model, tmp_path, {"a": {"r": 5, "target_modules": targets}})
    outputs = run_tiny(tmp_path, ["a"], "--dtype", "float32", "--tp", 3, *flags)
    check_against_peft(family, model, tmp_path, outputs, 1e-4)


@torch.no_grad()
def test_the_dense_mlps_among_experts_match_the_merged_model(tmp_path):
    """peft takes these modules' names for the routed experts', so it cannot make this adapter."""
    model, matrices = save_model("deepseek-v2", tmp_path), {}
    for name, module in model.named_modules():
        if ".mlp." in name and name.endswith("_proj"):
            a = torch.randn(3, module.in_features) / module.in_features**0.5
            b = torch.randn(module.out_features, 3) / 4
            module.weight += 2 * b @ a
            matrices |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    assert any("shared_experts" in name for name in matrices)
    (folder := tmp_path / "a").mkdir()
    save_file(matrices, folder / "adapter_model.safetensors")
    config = {"r": 3, "lora_alpha": 6, "target_modules": tiny_adapters.MLP}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    flags = ["--dtype", "float32", "--tp", 2, "--lora-modules", f"a={folder}"]
    assert errors(model, run_tiny(tmp_path, ["a"], *flags)["a"]).max() < 1e-4


def test_the_default_model_matches(default_model, tmp_path):
    model = load_model(default_model)
    configs = {"rank-16": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}}
    if LONG:
        configs["rslora"] = tiny_adapters.CONFIGS["patterns"] | {"use_rslora": True}
    flags = save_adapters(model, tmp_path, configs, strength=0.1)
    rows = [{"messages": messages} for messages in CONVERSATIONS[: 2 if LONG else 1]]
    outputs = run_mixed(rows, configs, "-m", default_model, "--dtype", "float32", *flags)
    check_against_peft("the default model", model, tmp_path, outputs, 1e-3)


@pytest.mark.parametrize("precision", [[], ["--quantization", "int8"]])
def test_lower_precisions_stay_as_close_with_an_adapter_as_without(precision, tmp_path):
    model = save_model("llama", tmp_path)
    flags = save_adapters(model, tmp_path, {"a": tiny_adapters.CONFIGS["patterns"]})
    outputs = run_tiny(tmp_path, ["a"], *precision, *flags)
    adapted = errors(load_adapted(model, tmp_path / "a"), outputs["a"]).mean()
    assert adapted < 2 * errors(model, outputs[None]).mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_files_load_exactly(dtype, tmp_path):
    model = save_model("llama", tmp_path)
    flags = save_adapters(model, tmp_path, {"a": tiny_adapters.CONFIGS["attention"]})
    path = tmp_path / "a/adapter_model.safetensors"
    rounded = {name: tensor.to(dtype) for name, tensor in load_file(path).items()}
    save_file({name: tensor.float() for name, tensor in rounded.items()}, path)
    expected = run_tiny(tmp_path, ["a"], "--dtype", "float32", *flags)
    save_file(rounded, path)
    assert run_tiny(tmp_path, ["a"], "--dtype", "float32", *flags) == expected


def refusal(model, adapter, layout=""):
    flags = ["-m", model, *layout.split(), "--lora-modules", f"a={adapter}"]
    return lockstep(
        "generate", "-i", "-", *flags, input='{"prompt_token_ids":[1]}', status=2
    ).stderr


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llama", {"use_dora": True}, "DoRA is not supported"),
        ("llama", {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("llama", {"target_modules": ["embed_tokens"]}, "embeddings take no adapters"),
        ("llama", {"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ("llama", {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ("llama", {"layer_replication": [(0, 2), (1, 3)]}, "layer_replication"),
        ("llama", {"trainable_token_indices": [3]}, "trainable_token_indices"),
        ("llama-biases", {"bias": "lora_only"}, "trained biases"),
        ("llama-biases", {"lora_bias": True}, "lora_bias"),
        ("deepseek-v3", {"target_modules": ["kv_b_proj"]}, "no linear layer model.layers.0"),
        ("qwen3-moe", {"target_parameters": ["experts.down_proj"]}, "routed experts"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(family, config, cause, tmp_path):
    model = save_model(family, tmp_path)
    adapt(model, **{"target_modules": ["o_proj"]} | config).save_pretrained(tmp_path / "a")
    assert cause in refusal(tmp_path, tmp_path / "a")


@pytest.mark.parametrize("layout", ["--tp 1", "--tp 3 --quantization int8"])
def test_what_peft_saves_of_the_model_must_equal_it(layout, tmp_path):
    model, folder = save_model("llama", tmp_path), tmp_path / "a"
    flags = [*layout.split(), "--lora-modules", f"a={folder}"]
    adapted = adapt(model, target_modules=["q_proj", "lm_head"])
    adapted.save_pretrained(folder, save_embedding_layers=False)
    expected = run_tiny(tmp_path, ["a"], *flags)
    adapted.save_pretrained(folder, save_embedding_layers=True)
    assert run_tiny(tmp_path, ["a"], *flags) == expected

    with torch.no_grad():
        adapted.base_model.model.lm_head.base_layer.weight[57] += 0.1
    adapted.save_pretrained(folder)
    assert "holds another lm_head.weight than the model's" in refusal(tmp_path, folder, layout)


def test_a_folder_that_is_no_plain_lora_for_this_model_is_refused(tmp_path):
    model, folder = save_model("llama", tmp_path), tmp_path / "a"
    ia3 = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    peft.get_peft_model(save_model("llama", tmp_path), ia3).save_pretrained(folder)
    assert "peft_type is IA3" in refusal(tmp_path, folder)

    adapted = adapt(model, target_modules=["q_proj"])
    adapted.save_pretrained(folder)
    save_model("qwen2", tmp_path / "other")
    assert "has the shape [8, 135]" in refusal(tmp_path / "other", folder)

    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "ADALORA"}))
    assert "peft_type is ADALORA" in refusal(tmp_path, folder)
    (folder / "adapter_config.json").write_text(json.dumps(config))

    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "truncated" in refusal(tmp_path, folder)
    weights.rename(folder / "adapter_model.bin")
    assert "convert adapter_model.bin" in refusal(tmp_path, folder)
