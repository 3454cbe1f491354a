"""Batch jobs with the options that came from vLLM."""

import json
import shutil
from pathlib import Path

import pytest
from support.cli import from_jsonl, generate, lockstep, to_jsonl

ROWS = [{"prompt_token_ids": [5, 6, 7, 8 + i], "max_tokens": 2} for i in range(3)]


def cut_after_first_row():
    whole = Path("out").read_text()
    Path("out").write_text(whole[: whole.index("\n") + 1])
    return whole


def tokenizer_folder(model, name, **changes):
    Path(name).mkdir()
    shutil.copy(model / "tokenizer.json", name)
    config = json.loads((model / "tokenizer_config.json").read_text())
    Path(name, "tokenizer_config.json").write_text(json.dumps(config | changes))
    return name


@pytest.mark.parametrize(
    ("flags", "equal_flags", "message"),
    [
        (
            '--hf-overrides {"rope_theta":5}',
            '--hf-overrides {"rope_theta":\t5}',
            "hf_overrides was",
        ),
        ("--tokenizer first", "--tokenizer moved", "tokenizer_config.json is another"),
        ("--skip-tokenizer-init", "--skip-tokenizer-init", "skip_tokenizer_init was true"),
        ("--max-logprobs 1", "--max-logprobs 1", "max_logprobs was 1"),
        ("--truncate-prompt-tokens 2", "--truncate-prompt-tokens 2", "truncate_prompt_tokens was"),
    ],
)
def test_resume_sees_what_changes_results(model, flags, equal_flags, message):
    shutil.copytree(tokenizer_folder(model, "first", eos_token="<file_sep>"), "moved")
    Path("in").write_text(to_jsonl(ROWS))
    job = ["generate", "-m", model, "-i", "in", "-o", "out"]
    lockstep(*job, *flags.split(" "))
    whole = cut_after_first_row()
    assert message in lockstep(*job, "--resume", status=2).stderr
    lockstep(*job, "--resume", "--download-dir", "elsewhere", *equal_flags.split(" "))
    assert Path("out").read_text() == whole


def test_a_key_stays_data_in_a_job_that_is_older_than_its_field(model):
    rows = [row | {"truncate_prompt_tokens": 1} for row in ROWS]
    assert generate(rows, "-m", model)[2]["prompt_token_ids"] == [10]

    Path("in").write_text(to_jsonl(rows))
    job = ["generate", "-m", model, "-i", "in", "-o", "out"]
    lockstep(*job)
    cut_after_first_row()
    first, *rest = Path("out.resume").read_text().splitlines(keepends=True)
    older = json.loads(first)
    del older["truncate_prompt_tokens"]
    Path("out.resume").write_text(to_jsonl([older]) + "".join(rest))
    lockstep(*job, "--resume")
    resumed = from_jsonl(Path("out").read_text())[2]
    assert resumed["prompt_token_ids"] == [5, 6, 7, 10]
    assert resumed["extra"] == {"truncate_prompt_tokens": 1}


def test_a_value_is_never_respelled_as_a_flag(model):
    job = ["generate", "-m", model, "--max_tokens", 1, "--seed", 1, "Hi", "-o", "out"]
    lockstep(*job, "--stop", "--max_tokens")
    assert json.loads(Path("out.resume").read_text().splitlines()[0])["stop"] == ["--max_tokens"]
