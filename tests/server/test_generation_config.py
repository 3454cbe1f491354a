"""A model's own sampling settings, on every front end that has chats."""

import json

import pytest
from support import cli
from support.server import serving
from support.worded_model import save_worded_model

from lockstep import LLM, InvalidArgument, SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
SETTINGS = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
CONFIG = SETTINGS | {"max_new_tokens": 5, "do_sample": True, "num_beams": 1, "use_cache": True}
OWN = SETTINGS | {"max_tokens": 5}


@pytest.fixture
def with_config(tmp_path_factory, default_model):
    folder = save_worded_model(tmp_path_factory.mktemp("model"), default_model)

    def write(config):
        (folder / "generation_config.json").write_text(json.dumps(config))
        return folder

    return write


def tokens(model, rows, *flags):
    rows = [{"seed": 1} | row for row in rows]
    return [row["outputs"][0]["token_ids"] for row in cli.generate(rows, "-m", model, *flags)]


def served(server, path, **body):
    reply = server.post(path, {"seed": 1, "return_token_ids": True} | body)
    return reply["choices"][0]["token_ids"]


def test_chats_follow_it_where_the_caller_says_nothing(with_config):
    model = with_config(CONFIG)
    chat, text, short = {"messages": HELLO}, {"prompt": "Hello"}, {"max_tokens": 5}
    rows = [chat | OWN, chat | OWN | {"top_k": 0}, text | short, text | OWN, chat | short]
    own, wide, plain, text_own, neutral = tokens(model, rows, "--generation-config", "neutral")
    assert len({tuple(found) for found in (own, wide, neutral)}) == 3 and plain != text_own

    assert tokens(model, [chat, chat | {"top_k": 0}, text | short]) == [own, wide, plain]
    assert tokens(model, [text, text | {"top_k": 20}], "--chat", "--top-k", 0) == [wide, own]
    assert tokens(model, [{"body": chat | {"seed": 1}}], "--top-k", 0) == [wide]
    assert tokens(model, [text], "--generation-config", "model") == [text_own]

    with serving(model) as server:
        assert served(server, "/v1/chat/completions", **chat) == own
        assert served(server, "/v1/chat/completions", **chat, top_k=0) == wide
        assert served(server, "/v1/completions", **text, **short) == plain
        assert 'generation_config.json: {"temperature":0.6,"top_k":20' in server.log()
    with serving(model, "--generation-config", "model") as server:
        assert served(server, "/v1/completions", **text) == text_own
        assert server.client.generate("Hello", {"sampling_seed": 1})["output_ids"] == text_own

    with LLM(model, seed=3) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(**OWN)
        assert llm.get_default_sampling_params(chat=False) == SamplingParams()
        (sample,) = llm.chat(HELLO, use_tqdm=False)[0].outputs
        assert [sample.token_ids] == tokens(model, [chat | {"seed": sample.seed}])
        (sample,) = llm.chat(HELLO, SamplingParams(seed=1, **short), use_tqdm=False)[0].outputs
        assert sample.token_ids == neutral
    with LLM(model, generation_config="vllm") as llm:
        assert llm.get_default_sampling_params() == SamplingParams()


def test_do_sample_false_is_greedy(with_config):
    with LLM(with_config({"do_sample": False, "temperature": 0.7, "stop_strings": "x"})) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0, stop=["x"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_beams": 4}, "num_beams is 4, which is not supported"),
        ({"suppress_tokens": [5]}, "suppress_tokens is"),
        ({"invented_later": 1}, "invented_later is 1"),
        ({"top_p": 7}, "top_p is 7"),
        ({"temperature": "hot"}, "temperature: expected a number"),
    ],
)
def test_what_cannot_be_followed_refuses_chats_alone(with_config, config, cause):
    model = with_config(config)
    assert cause in cli.lockstep("generate", "-m", model, "--chat", "Hi", status=2).stderr
    with LLM(model) as llm:
        with pytest.raises(InvalidArgument, match=f"{cause}.*--generation-config"):
            llm.chat(HELLO)
        assert llm.generate("Hello", use_tqdm=False)[0].outputs
    assert tokens(model, [{"messages": HELLO, "max_tokens": 1}], "--generation-config", "neutral")


def test_transformers_own_defaults_are_accepted(with_config):
    from transformers import GenerationConfig

    defaults = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    with LLM(with_config(defaults)) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0, top_k=50)


class Job:
    def __init__(self, model, folder):
        self.out, self.side = folder / "out.jsonl", folder / "out.jsonl.resume"
        (folder / "in.txt").write_text("One\nTwo\nThree\n")
        self.command = ["generate", "-m", model, "-i", folder / "in.txt", "-o", self.out]

    def run(self, *flags, status=0):
        flags = ["--chat", "--max-tokens", 4, "--resume", *flags]
        return cli.lockstep(*self.command, *flags, status=status).stderr

    def cut(self, without=()):
        """Leaves one row, and returns all that there were."""
        whole = self.out.read_text()
        self.out.write_text(whole.split("\n")[0] + "\n")
        manifest, rest = self.side.read_text().split("\n", 1)
        kept = {key: value for key, value in json.loads(manifest).items() if key not in without}
        self.side.write_text(f"{json.dumps(kept)}\n{rest}")
        return whole


LATER_KEYS = ["generation_config", "model_sampling", "model_chat_sampling", "tokenizer_eos_id"]


def test_a_job_from_before_the_option_resumes_with_neutral_settings(with_config, tmp_path):
    job = Job(with_config(CONFIG), tmp_path)
    job.run("--generation-config", "neutral")
    whole = job.cut(without=LATER_KEYS)
    refusal = job.run("--generation-config", "auto", status=2)
    assert 'generation_config was "neutral" and is now "auto"' in refusal
    job.run()
    assert job.out.read_text() == whole


def test_a_flag_that_hides_a_setting_is_another_job(with_config, tmp_path):
    job = Job(with_config(CONFIG), tmp_path)
    job.run()
    whole = job.cut()
    assert "model_chat_sampling was" in job.run("--temperature", 1, status=2)
    job.run()
    assert job.out.read_text() == whole


def test_a_job_whose_rows_ran_past_the_tokenizers_eos_goes_on_so(default_model, tmp_path):
    (tmp_path / "model").mkdir()
    job = Job(save_worded_model(tmp_path / "model", default_model, eos_token_id=0), tmp_path)
    flags = ("--logit-bias", "2=100")
    job.run(*flags)
    job.cut(without=LATER_KEYS)
    job.run(*flags)
    first, *_, last = (json.loads(row)["outputs"][0] for row in job.out.read_text().splitlines())
    assert (first["finish_reason"], last["finish_reason"]) == ("stop", "length")
