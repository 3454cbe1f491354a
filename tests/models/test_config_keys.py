"""Each key of config.json is honoured, known to be harmless, or refused by name."""

import json
import shutil

import pytest
import torch
import transformers
from support import tiny_models
from support.cli import lockstep
from support.reference import errors, run_tiny
from support.tiny_models import edit_config, save_model
from support.worded_model import TINY_CONFIG

from lockstep import LLM, ModelError, SamplingParams

# The first tiny model of each family, or one that has more keys.
FIRST_OF_TYPE = {kind: name for name, (kind, _) in reversed(tiny_models.CONFIGS.items())}
FAMILIES = sorted((FIRST_OF_TYPE | {"llama": "llama3", "qwen3": "qwen3-yarn"}).values())
UNKNOWN = "neither Lockstep nor transformers knows"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama-linear", {"rope_scaling": {}}),
        ("llama-yarn", {"original_max_position_embeddings": 32}),
        ("llama3", {"original_max_position_embeddings": 16}),
        ("llama3", {"architectures": ["FSDPLlamaForCausalLM"], "is_causal": True}),
        ("llama3", {"attn_logit_softcapping": 0.5, "logits_scaling": 3.0, "sliding_window": 1024}),
    ],
    ids=str,
)
def test_an_unusual_config_means_what_it_does_to_transformers(name, change, tmp_path):
    save_model(name, tmp_path)
    edit_config(tmp_path, lambda config: config.update(change))
    rows = run_tiny(tmp_path, "--dtype", "float32")
    assert errors(tiny_models.load_model(tmp_path), rows).max() < 1e-4


def test_yarn_matches_past_max_position_embeddings(tmp_path):
    model = save_model("llama-yarn", tmp_path, max_position_embeddings=128)
    tokens = tiny_models.random_tokens(200, seed=0)
    with LLM(tmp_path, dtype="float32") as llm:
        params = SamplingParams(max_tokens=1, logprobs=0, seed=0)
        (sample,) = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)[0].outputs
    expected = tiny_models.logits_of(model, tokens)[-1].log_softmax(-1)[sample.token_ids[0]]
    assert sample.cumulative_logprob == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"is_causal": False}, "is_causal is false"),
        ({"model_type": "made_up"}, "the model_type made_up"),
        ({"model_type": "qwen2"}, "model_type is qwen2, but the architecture is LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"sliding_window": 16}, "sliding_window is 16"),
        ({"attention_chunk_size": 16}, "attention_chunk_size is 16"),
        ({"layer_types": ["sliding_attention"]}, "layer_types is"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config is"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention is"),
        (
            {"rope_theta": None, "rope_parameters": {"rope_theta": 5}}
            | {"rope_scaling": {"type": "linear", "factor": 2}},
            "rope_scaling hides rope_parameters",
        ),
        ({"auto_map": {"AutoModel": "own.Model"}, "scale_emb": 12}, "may know: scale_emb"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(change, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG | change))
    assert cause in lockstep("info", "-m", tmp_path, status=2).stderr


def keys_looked_up(folder, monkeypatch):
    """All that transformers asks a config for while it loads a model and computes logits."""
    keys, look_up = set(), transformers.PreTrainedConfig.__getattribute__

    def spy(config, key):
        keys.add(key)
        return look_up(config, key)

    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedConfig, "__getattribute__", spy)
        model = tiny_models.load_model(folder)
        model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, pad_token_id=0)
    keys -= transformers.GenerationConfig().to_dict().keys()
    fields = model.config.to_dict().keys()
    return {key for key in keys if key in fields or not hasattr(type(model.config), key)}


def start_log(folder, capfd):
    try:
        LLM(folder, load_format="dummy", threads=1).shutdown()
    except ModelError as error:
        return str(error)
    return capfd.readouterr().err


@pytest.mark.parametrize("name", FAMILIES)
def test_we_know_every_key_that_transformers_looks_up(name, tmp_path, monkeypatch, capfd):
    save_model(name, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    unknown = []
    for key in [None, "made_up", *sorted(keys_looked_up(tmp_path, monkeypatch) - saved.keys())]:
        (tmp_path / "config.json").write_text(json.dumps(saved | ({key: 1} if key else {})))
        if UNKNOWN in start_log(tmp_path, capfd):
            unknown.append(key)
    assert unknown == ["made_up"]


def test_the_default_models_keys_are_all_known(default_model, capfd):
    assert UNKNOWN not in start_log(default_model, capfd)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_update_takes_the_same_config_in_the_older_spelling(name, tmp_path):
    def to_older_spelling(config):
        if "full_attention" not in config["rope_parameters"]:
            rope = config["rope_scaling"] = config.pop("rope_parameters")
            config["rope_theta"], rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
        if "layer_types" not in tiny_models.CONFIGS[name][1]:
            config.pop("layer_types", None)
        config["sliding_window"] = config.get("sliding_window") or 4096
        if name == "qwen3-moe":
            config["num_experts"] = config.pop("num_local_experts")

    save_model(name, tmp_path)
    with LLM(tmp_path) as llm:
        edit_config(tmp_path, to_older_spelling)
        assert llm.update_weights_from_disk(tmp_path) == 1


def test_an_update_compares_the_encoder_and_the_image_processor(vlm, tmp_path):
    folder = shutil.copytree(vlm, tmp_path / "next")
    with LLM(vlm) as llm:
        transformers.AutoConfig.from_pretrained(vlm).to_json_file(folder / "config.json", False)
        assert llm.update_weights_from_disk(folder) == 1
        for file in folder.glob("*processor_config.json"):
            file.write_text(file.read_text().replace("0.48", "0.5"))
        with pytest.raises(ModelError, match="the image processor in"):
            llm.update_weights_from_disk(folder)
        edit_config(folder, lambda config: config["vision_config"].update(layer_norm_eps=0.1))
        with pytest.raises(ModelError, match="vision_config.layer_norm_eps is 0.1"):
            llm.update_weights_from_disk(folder)


def test_kimi_k2_is_deepseek_v3_with_one_group_and_no_prediction_layer(tmp_path):
    model = save_model("deepseek-v3", tmp_path, n_group=1, topk_group=1)
    published = {
        "model_type": "kimi_k2",
        "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        "aux_loss_alpha": 0.001,
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 0,
        "scoring_func": "sigmoid",
        "seq_aux": True,
        "topk_method": "noaux_tc",
    }
    edit_config(tmp_path, lambda config: config.update(published))
    assert errors(model, run_tiny(tmp_path, "--dtype", "float32", "--pp", 2)).max() < 1e-4
