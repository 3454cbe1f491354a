"""What a trainer saves beside an adapter's matrices."""

import json
import shutil

import pytest
from support.cli import generate, lockstep
from support.server import serving
from support.worded_model import save_worded_adapter, save_worded_model

from lockstep import LLM, LoRARequest, ModelError, SamplingParams

ASKED = [{"role": "user", "content": "Name a river."}]
TEMPLATE = "Task: {{ messages[-1].content }}{{ eos_token }}"


@pytest.fixture
def base(default_model, tmp_path):
    (tmp_path / "base").mkdir()
    return save_worded_model(tmp_path / "base", default_model)


@pytest.fixture
def tuned(base, tmp_path):
    """With a tokenizer that has another template, and the end of turn <|endoftext|>, which is 0."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(save_worded_adapter(tmp_path / "tuned"))
    return tmp_path / "tuned"


def test_chats_use_its_template_on_every_front_end(base, tuned):
    import transformers

    saved = transformers.AutoTokenizer.from_pretrained(tuned)
    wanted = saved.apply_chat_template(ASKED, return_dict=False)
    flags = ["--lora-modules", f"tuned={tuned}"]
    rows = [{"messages": ASKED, "lora": name, "max_tokens": 1} for name in ("tuned", "")]
    own, plain = (row["prompt_token_ids"] for row in generate(rows, "-m", base, *flags))
    assert own == wanted != plain
    with LLM(base) as llm:
        request = LoRARequest("tuned", 1, tuned)
        (output,) = llm.chat(ASKED, lora_request=request)
        assert (output.prompt_token_ids, output.prompt) == (wanted, saved.decode(wanted))
        given = "{{ messages[0].content }}"
        assert (
            llm.chat(ASKED, lora_request=request, chat_template=given)[0].prompt == "Name a river."
        )
    with serving(base, *flags) as server:
        body = {"model": "tuned", "messages": ASKED}
        assert server.post("/tokenize", body)["tokens"] == wanted
        body |= {"max_tokens": 1, "return_token_ids": True}
        assert server.post("/v1/chat/completions", body)["prompt_token_ids"] == wanted


def test_its_samples_stop_at_its_end_of_turn(base, tuned):
    params = SamplingParams(max_tokens=3, logit_bias={0: 100})
    with LLM(base, lora_modules={"tuned": tuned}) as llm:
        outputs = llm.generate([[5], [5]], params, lora_request=["tuned", None])
    assert [output.outputs[0].token_ids for output in outputs] == [[0], [0, 0, 0]]


def test_resuming_notices_another_template(base, tuned, tmp_path):
    job = ["generate", "-m", base, "-o", tmp_path / "out", "--resume", "--chat", "--max-tokens", 1]
    job += ["--lora", "a", "--lora-modules", f"a={tuned}", "--", "Hi"]
    lockstep(*job)
    (tuned / "chat_template.jinja").write_text("Now " + TEMPLATE)
    assert "the adapter a is another" in lockstep(*job, status=2).stderr


def test_other_tokens_and_a_file_that_is_being_written_are_refused(base, tmp_path):
    folder = save_worded_adapter(tmp_path / "tuned")
    with LLM(base, lora_modules={"x": folder}) as llm:
        writing = open(folder / "adapter_model.safetensors", "r+b")  # noqa: SIM115
        with writing, pytest.raises(ModelError, match="adapter_model.safetensors"):
            llm.load_adapter("x", folder)
        text = (base / "tokenizer.json").read_text().replace("<repo_name>", "<think>")
        (folder / "tokenizer.json").write_text(text)
        with pytest.raises(ModelError, match="tokenizer beside the adapter.*<think>"):
            llm.load_adapter("x", folder)
        assert llm.adapters()["x"]["version"] == 1


@pytest.mark.parametrize(
    ("trained_on", "warns"),
    [("Org/Tiny-Base", True), ("org/tiny-instruct", False), ("/data/tiny", False), (None, False)],
)
def test_another_base_model_draws_a_warning(base, tmp_path, trained_on, warns):
    snapshot = shutil.copytree(base, tmp_path / "models--Org--Tiny-Instruct/snapshots" / ("a" * 40))
    folder = save_worded_adapter(tmp_path / "tuned", base_model_name_or_path=trained_on)
    flags = ["-m", snapshot, "--lora-modules", f"a={folder}", "-i", "-"]
    log = lockstep("generate", *flags, input=json.dumps({"prompt": "Hi"})).stderr
    assert (f"trained on {trained_on} (base_model_name_or_path)" in log) == warns
