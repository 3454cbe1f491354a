"""The encoder's config and weights. tests/image compares what it computes with transformers."""

import pytest
import torch
from support import tiny_vlm
from support.cli import generate, lockstep
from support.image_files import data_url
from support.tiny_models import edit_config

from lockstep import LLM, SamplingParams, digest

IMAGE = tiny_vlm.random_image(60, 30)
KERNEL = "model.vision_model.embeddings.patch_embedding.weight"


@pytest.fixture
def model(tmp_path):
    return tiny_vlm.save_vlm(tmp_path)


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("vision_config", {"hidden_act": "quick_gelu"}, "activation quick_gelu is not supported"),
        ("vision_config", {"num_channels": 1}, "num_channels must be 3"),
        ("vision_config", {"num_attention_heads": 4}, "no multiple of its 4 heads"),
        ("vision_config", {"patch_size": 6}, "a tile has 7 x 7 patches"),
        ("vision_config", {"patch_size": 50}, "a tile has 0 x 0 patches"),
        ("vision_config", {"image_size": 28}, "tiles of 42 pixels (max_image_size) and 9 tokens"),
        ("text_config", {"model_type": "mistral"}, "the text model mistral is not supported"),
    ],
)
def test_a_config_that_cannot_run_is_refused(section, change, cause, model, tmp_path):
    edit_config(tmp_path, lambda config: config[section].update(change))
    assert cause in lockstep("generate", "-m", tmp_path, "Hi", status=2).stderr


def test_without_its_processor_a_model_serves_text(model, tmp_path):
    rows = [{"prompt": "Hi"}, {"prompt": "<image>", "images": [data_url(IMAGE)]}]
    flags = ["-m", tmp_path, "--seed", 1, "--max-tokens", 4, "--load-format", "dummy"]
    text, _ = generate(rows, *flags)
    for path in tmp_path.glob("*processor_config.json"):
        path.unlink()
    served, refused = generate(rows, *flags, status=1)
    assert served == text
    assert "the model has no preprocessor_config.json" in refused["error"]


def test_the_kernel_may_come_with_any_strides(model, tmp_path):
    def answer(llm):
        prompt = {"prompt": "<image>", "multi_modal_data": {"image": IMAGE}}
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].cumulative_logprob

    kernel = model.state_dict()[KERNEL]
    with LLM(tmp_path, tensor_parallel_size=2) as llm:
        before = answer(llm)
        llm.update_weights({KERNEL: kernel.transpose(2, 3)})
        assert answer(llm) != before
        llm.update_weights({KERNEL: kernel.to(memory_format=torch.channels_last)})
        assert answer(llm) == before
        assert llm.weights_digest() == digest(model.state_dict())


def test_a_tied_head_makes_no_difference_to_the_digest(model, tmp_path):
    model.lm_head.weight = model.get_input_embeddings().weight
    edit_config(tmp_path, lambda config: config.update(tie_word_embeddings=True))
    with LLM(tmp_path, load_format="dummy") as llm:
        llm.update_weights(model.state_dict())
        assert llm.weights_digest() == digest(model.state_dict())
