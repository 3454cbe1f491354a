"""The options and fields that scripts for vLLM pass."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from support.llm import PROMPTS, bits, scores
from support.mock_hub import MockHub

from lockstep import LLM, InvalidArgument, ModelError, SamplingParams

CHAT = [{"role": "user", "content": "Hi"}]
PARAMS = SamplingParams(seed=1, max_tokens=4, logprobs=0)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def other_tokenizer(worded, tmp_path):
    """A folder with nothing else. It has a template and an end of turn of its own."""
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    for name in TOKENIZER_FILES:
        shutil.copy(worded / name, folder)
    normalizer = {"type": "Replace", "pattern": {"String": "HI"}, "content": "hi"}
    edit(folder / "tokenizer.json", normalizer=normalizer)
    template = "Q: {{ messages[0].content }}"
    edit(folder / "tokenizer_config.json", chat_template=template, eos_token="<file_sep>")
    return folder


def test_options_that_cannot_change_a_result(a):
    options = {"swap_space": 4, "disable_custom_all_reduce": True, "model_impl": "vllm"}
    options |= {"enable_chunked_prefill": False, "scheduling_policy": "priority", "block_size": 16}
    with LLM(a.folder, tokenizer=a.folder, hf_overrides={}, **options) as llm:
        assert bits(llm) == a.bits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_impl": "transformers"}, "runs only its own models, so use auto"),
        ({"dtype": "half"}, "use bfloat16, or float32"),
        ({"rope_scaling": {"factor": 2}}, "put it in hf_overrides"),
        ({"trust_remote_code": "yes"}, "either on or off"),
        ({"hf_overrides": lambda config: config}, "it must be a dict"),
        ({"hf_overrides": "[1]"}, "hf_overrides: expected an object"),
        ({"return_sampling_mask": True}, "set it in SamplingParams"),
        ({"max_logprobs": -2}, "max_logprobs is -2"),
    ],
)
def test_other_values_are_refused_with_advice(a, options, message):
    with pytest.raises(InvalidArgument, match=message):
        LLM(a.folder, **options)


def test_a_tokenizer_from_elsewhere_is_as_if_it_lay_in_the_model(worded, other_tokenizer, tmp_path):
    merged = shutil.copytree(worded, tmp_path / "merged")
    shutil.copytree(other_tokenizer, merged, dirs_exist_ok=True)

    def results(llm):
        (end,) = llm.tokenize("<file_sep>")
        ending = SamplingParams(logit_bias={end: 100})
        outputs = llm.chat([CHAT] * 4, [PARAMS, PARAMS, ending, ending], use_tqdm=False)
        assert outputs[0].prompt == "Q: Hi" and outputs[3].outputs[0].token_ids == [end]
        assert llm.get_tokenizer().encode("HI") == llm.tokenize("hi")
        return [(one.prompt_token_ids, one.outputs[0].text) for one in outputs]

    with LLM(merged) as whole, LLM(worded, tokenizer=other_tokenizer, dp=2) as llm:
        assert results(llm) == results(whole)
        assert llm.update_weights_from_disk(worded) == 1
    (other_tokenizer / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="has no tokenizer.json"):
        LLM(worded, tokenizer=other_tokenizer)


def test_downloads_go_to_download_dir(worded, other_tokenizer, tmp_path, monkeypatch):
    with MockHub({path.name: path.read_bytes() for path in other_tokenizer.iterdir()}) as hub:
        for name, value in hub.environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        hub.refs, folder = ["v2"], tmp_path / "downloads"
        with LLM(worded, tokenizer=hub.repo, tokenizer_revision="v2", download_dir=folder) as llm:
            assert llm.chat(CHAT, use_tqdm=False)[0].prompt == "Q: Hi"
        hub.files = {path.name: path.read_bytes() for path in worded.iterdir()}
        hub.refs, hub.commit = ["main"], "b" * 40
        with LLM(hub.repo, tokenizer=hub.repo, download_dir=folder, tp=2) as llm:
            hub.commit = "c" * 40
            llm.update_weights_from_disk(hub.repo)
    commits = sorted(path.name[0] for path in folder.glob("models--org--model/snapshots/*"))
    assert commits == ["a", "b", "c"] and not (tmp_path / "home").exists()


def test_without_a_tokenizer_only_ids_go_in_and_out(worded, tmp_path):
    with LLM(worded) as llm:
        expected = scores(llm.generate(PROMPTS[0], PARAMS, use_tqdm=False)[0].outputs[0])
    broken = shutil.copytree(worded, tmp_path / "model")
    (broken / "tokenizer.json").write_text("{")
    with LLM(broken, skip_tokenizer_init=True, dp=2, max_logprobs=3) as llm:
        for output in llm.generate([PROMPTS[0]] * 2, PARAMS, use_tqdm=False):
            assert scores(output.outputs[0]) == expected and output.outputs[0].text == ""
        with pytest.raises(InvalidArgument, match="has skip_tokenizer_init"):
            llm.generate("Hi")
        llm.generate(PROMPTS[0], SamplingParams(prompt_logprobs=3), use_tqdm=False)
        with pytest.raises(InvalidArgument, match=r"the limit is 3 \(max_logprobs\)"):
            llm.generate(PROMPTS[0], SamplingParams(prompt_logprobs=4))


LINEAR = {"rope_type": "linear", "factor": 4.0}
OLD_FILE = {"rope_theta": 50.0, "rope_scaling": LINEAR | {"factor": 2.0}}
NEW_FILE = {"rope_parameters": LINEAR | {"factor": 2.0, "rope_theta": 50.0}}


@pytest.mark.parametrize("file", [OLD_FILE, NEW_FILE])
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 50.0}),
        ({"rope_parameters": LINEAR}, LINEAR | {"rope_theta": 50.0}),
        ({"rope_theta": 3.0}, LINEAR | {"factor": 2.0, "rope_theta": 3.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 50.0}),
    ],
)
def test_overrides_win_in_any_spelling(worded, tmp_path, file, overrides, rope):
    folder = tmp_path / "model"
    shutil.copytree(worded, folder, ignore=lambda *_: TOKENIZER_FILES)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config | file))
    with LLM(folder, hf_overrides=overrides | {"rms_norm_eps": 0.1}, dtype="float32") as llm:
        (output,) = llm.generate(PROMPTS[1], SamplingParams(prompt_logprobs=0), use_tqdm=False)
        assert llm.update_weights_from_disk(folder) == 1
    pairs = zip(PROMPTS[1][1:], output.prompt_logprobs[1:], strict=True)
    ours = torch.tensor([found[token].logprob for token, found in pairs])

    wanted = transformers.LlamaConfig(**config | {"rope_parameters": rope, "rms_norm_eps": 0.1})
    model = transformers.LlamaForCausalLM(wanted)
    weights = load_file(folder / "model.safetensors")
    model.load_state_dict({name: torch.tensor(one) for name, one in weights.items()}, strict=False)
    ids = torch.tensor(PROMPTS[1])
    theirs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert (ours - theirs).abs().max() < 1e-4


def test_a_section_is_overridden_key_by_key_and_a_slip_is_refused(vlm):
    with LLM(vlm, hf_overrides={"text_config": {"max_position_embeddings": 77}}, tp=2) as llm:
        assert llm.plan()["max_model_len"] == 77
    with pytest.raises(ModelError, match="hf_overrides: .* no setting text_config.rope_teta"):
        LLM(vlm, hf_overrides={"text_config": {"rope_teta": 5}})


def test_a_truncated_prompt_is_its_last_tokens(worded):
    text = " ".join(map(str, range(200)))
    with LLM(worded, max_model_len=50) as llm:
        ids = llm.tokenize(text)
        for limit, max_tokens, kept in [(7, 4, 7), (-1, 4, 46), (-1, None, 49)]:
            params = SamplingParams(seed=1, logprobs=0, max_tokens=max_tokens)
            (expected,) = llm.generate(ids[-kept:], params, use_tqdm=False)
            params.truncate_prompt_tokens = limit
            for output in llm.generate([text, np.array(ids)], params, use_tqdm=False):
                assert (output.prompt_token_ids, output.outputs) == (ids[-kept:], expected.outputs)
        with pytest.raises(InvalidArgument, match="the prompt has 51 tokens"):
            llm.generate(text, SamplingParams(truncate_prompt_tokens=51))
    for bad in (0, -2):
        with pytest.raises(InvalidArgument, match="it must be positive, or -1"):
            SamplingParams(truncate_prompt_tokens=bad)


def test_an_image_is_never_cut(vlm):
    prompt = {"prompt": "<image>Hi", "multi_modal_data": {"image": np.zeros((8, 8, 3), np.uint8)}}
    with LLM(vlm) as llm:
        llm.generate(prompt, SamplingParams(max_tokens=1, truncate_prompt_tokens=-1), False)
        with pytest.raises(InvalidArgument, match="cannot cut one with images to 3"):
            llm.generate(prompt, SamplingParams(truncate_prompt_tokens=3))


def test_priorities_change_the_order_and_no_bits(a):
    prompts = [[1 + i] * 40 for i in range(12)]
    priorities = [5 * i % 7 - 3 for i in range(12)]
    params = SamplingParams(n=2, seed=1, max_tokens=40, ignore_eos=True, logprobs=0)
    with LLM(a.folder, kv_cache_tokens=256, tp=2) as llm:
        expected = [one.outputs for one in llm.generate(prompts, params, False)]
        before = llm.stats()["preemptions"]
        outputs = llm.generate(prompts, params, False, priority=priorities)
        assert [one.outputs for one in outputs] == expected and llm.stats()["preemptions"] > before
        with pytest.raises(InvalidArgument, match="12 prompts, but 1 priorities"):
            llm.generate(prompts, priority=[1])
