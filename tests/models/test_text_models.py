"""The text model inside a checkpoint that also takes images."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import tiny_models
from support.cli import generate, plan
from support.llm import bits
from support.reference import errors, run_tiny
from support.tiny_adapters import load_adapted, save_adapters
from support.tiny_models import edit_config
from tokenizers import Tokenizer, models

import lockstep

SCORED = "--dtype float32 --logprobs 0 --prompt-logprobs 0 --max-tokens 4".split()
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIGLIP |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 61, "num_position_embeddings": 4}
WRAPPERS = {
    "gemma3": ("gemma3", {"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
    "qwen3.5": ("qwen3_5", {"vision_config": QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe", {"vision_config": QWEN_VISION}),
}


@pytest.fixture(params=WRAPPERS)
def model(request, tmp_path):
    model_type, fields = copy.deepcopy(WRAPPERS[request.param])
    text = copy.deepcopy(tiny_models.COMMON | tiny_models.CONFIGS[request.param][1])
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **fields)
    torch.manual_seed(0)
    made = transformers.AutoModelForImageTextToText.from_config(config, **tiny_models.ANY_WIDTH)
    tiny_models.randomize(made.eval())
    made.save_pretrained(tmp_path)
    return made


def test_it_matches_transformers_and_takes_the_whole_models_updates(model, tmp_path):
    assert errors(model, run_tiny(tmp_path, "--dtype", "float32", "--tp", 2)).max() < 1e-4
    with lockstep.LLM(tmp_path) as llm:
        expected = bits(llm)
        llm.sleep(level=2)
        llm.update_weights(model.state_dict())
        llm.wake_up()
        assert (llm.weights_digest(), bits(llm)) == (lockstep.digest(model.state_dict()), expected)


@pytest.mark.parametrize("model", ["qwen3.5"], indirect=True)
def test_a_chat_ends_at_either_end_token_and_takes_no_images(model, tmp_path):
    (
        tmp_path / "generation_config.json"
    ).unlink()  # So only text_config and the tokenizer have one.
    vocabulary = {"a": 0, "b": 1, "<|endoftext|>": tiny_models.EOS, "<|im_end|>": 3}
    words = Tokenizer(models.BPE(vocabulary, []))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<|im_end|>"
    ).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    with lockstep.LLM(tmp_path) as llm:
        for token, reason in [(1, "length"), (2, "stop"), (3, "stop")]:
            params = lockstep.SamplingParams(max_tokens=2, logit_bias={token: 100})
            (output,) = llm.chat([{"role": "user", "content": "ab"}], params)
            assert (output.prompt_token_ids, output.outputs[0].finish_reason) == ([0, 1], reason)
        with pytest.raises(lockstep.InvalidArgument, match="has images, but only the text model"):
            llm.chat([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])


def test_it_aligns(model, tmp_path):
    row = run_tiny(tmp_path)[-1]
    lockstep.align(model)
    ours = lockstep.token_logprobs(model, torch.tensor([row["prompt_token_ids"]])).logprobs[0, 1:]
    assert torch.equal(ours, torch.tensor(row["prompt_logprobs"][1:]))


@pytest.mark.parametrize("model", ["gemma3"], indirect=True)
@pytest.mark.parametrize(
    "targets", [["q_proj"], r"model\.language_model\..*\.(v|up)_proj"], ids=str
)
def test_an_adapter_has_the_whole_models_names(targets, model, tmp_path):
    flags = save_adapters(model, tmp_path, {"a": {"r": 3, "target_modules": targets}})
    row = {"prompt_token_ids": tiny_models.random_tokens(60, seed=0), "lora": "a"}
    rows = generate([row], "-m", tmp_path, *SCORED, *flags)
    assert errors(load_adapted(model, tmp_path / "a"), rows).max() < 1e-4
    assert errors(model, rows).max() > 0.01


@pytest.mark.parametrize("model", ["gemma3"], indirect=True)
def test_gemmas_published_names_and_keys(model, tmp_path):
    def published(name):
        name = name.removeprefix("model.").replace("language_model.model.", "language_model.")
        return name.replace("language_model.", "language_model.model.")

    def respell(config):
        text = config["text_config"]
        full, sliding = map(
            text.pop("rope_parameters").get, ("full_attention", "sliding_attention")
        )
        text.update(rope_theta=full.pop("rope_theta"), rope_local_base_freq=sliding["rope_theta"])
        text.update(rope_scaling=full, sliding_window_pattern=2, layer_types=None)
        for key in ("tie_word_embeddings", "hidden_activation", "rms_norm_eps"):
            config.pop(key, None), text.pop(key)

    expected = run_tiny(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {published(name): tensor.clone() for name, tensor in tensors.items()}
    assert "language_model.model.norm.weight" in renamed
    save_file(renamed, tmp_path / "model.safetensors")
    edit_config(tmp_path, respell)
    assert run_tiny(tmp_path) == expected


@pytest.mark.parametrize("model", ["qwen3.5-moe"], indirect=True)
def test_the_quantization_may_stand_in_either_config(model, tmp_path):
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert plan(tmp_path)["quantization"] == "none"
    expected = run_tiny(tmp_path, "--quantization", "fp8")
    edit_config(tmp_path, lambda config: config["text_config"].update(fp8))
    assert plan(tmp_path)["quantization"] == "fp8"
    assert (
        run_tiny(tmp_path, "--tp", 3)
        == expected
        != run_tiny(tmp_path, "--hf-overrides", '{"text_config": {"quantization_config": null}}')
    )
