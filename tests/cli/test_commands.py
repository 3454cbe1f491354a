"""Usage, prompts on the command line, `info` and `bench engine`."""

import itertools
import json
import os
import sys
from pathlib import Path

import pytest
from support.cli import command, from_jsonl, generate, lockstep
from support.paths import ROOT
from support.processes import running, terminal_output
from tokenizers import Tokenizer

# Loading this would fail, so a test that names it shows that the refusal came first.
NO_MODEL = "/no/such/model"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "give a prompt"),
        (["hi", "--frobnicate"], "--frobnicate"),
        (["hi", "-i", "-"], "excludes"),
        (["hi", "--resume"], "requires --output"),
        (["hi", "-o", "out", "--resume", "--overwrite"], "excludes"),
        (["hi", "-o", "-", "--resume"], "--resume needs a regular file"),
        (["hi", "--temperature", "hot"], '--temperature: expected a number, not "hot"'),
        (["hi", "--temperature", "-1"], "temperature"),
        (["hi", "--temperature", "nan"], "temperature"),
        (["hi", "--max-tokens", ""], "--max-tokens: expected an integer"),
        (["hi", "--tp", "99999999999"], "out of range"),
        (["hi", "--logit-bias", "5"], "expected ID:BIAS"),
        (["hi", "--load-format", "gguf"], "expected auto|dummy"),
        (["-i", "absent.jsonl"], "cannot open absent.jsonl: No such file"),
        (["-i", "."], "is a folder"),
        (["hi", "-o", "."], "not the name of a file"),
        (["hi", "-o", "absent/out"], "cannot write absent/out: No such file"),
        (["hi", "--stats", "absent/stats"], "cannot write absent/stats"),
        (["hi", "-o", "out", "--stats", "./out"], "both --stats and the output"),
        (["hi", "-o", "out"], "No such file"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_nothing_behind(args, cause):
    result = lockstep("generate", "-m", NO_MODEL, *args, status=2)
    assert cause in result.stderr
    assert result.stdout == "" and os.listdir() == []


def test_help_and_version():
    assert "--tensor-parallel-size" in lockstep("generate", "--help").stdout
    version = json.loads(lockstep("info", "--json").stdout)["version"]
    assert lockstep("--version").stdout == f"lockstep {version}\n"
    assert "generate" in lockstep(status=2).stderr


def test_the_default_model_answers():
    args = ["--tp", 2, "--chat", "--temperature", 0, "--max-tokens", 12]
    assert "Paris" in lockstep("generate", *args, "What is the capital of France?").stdout


def test_prompts_reach_the_tokenizer_unchanged(model):
    prompts = ["[INST] a, b [/INST]", "{}", "info", 'x="1"', "a\nb", '{"prompt": 1}', "--tp"]
    args = ["generate", "-m", model, "--max-tokens", 1, "-o", "-", *prompts[:-1], "--", prompts[-1]]
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    rows = from_jsonl(lockstep(*args).stdout)
    assert [row["prompt_token_ids"] for row in rows] == [tokenizer.encode(p).ids for p in prompts]


@pytest.mark.parametrize(("prompts", "n"), [(["a"], 1), (["a"], 2), (["a", "b"], 2)])
def test_plain_text_is_the_text_of_the_rows(model, prompts, n):
    args = ["generate", "-m", model, "--seed", 1, "--max-tokens", 8, "-n", n, *prompts]
    rows = from_jsonl(lockstep(*args, "--logprobs", 0).stdout)
    texts = [sample["text"] for row in rows for sample in row["outputs"]]
    assert len(texts) == n * len(prompts)
    assert lockstep(*args).stdout == "\n\n".join(texts) + "\n"


def test_a_single_prompt_streams(model):
    args = ["generate", "-m", model, "--max-tokens", 8000, "--ignore-eos", "--stats", "stats", "a"]
    with running(command(*args)) as process:
        assert os.read(process.stdout.fileno(), 1)
        process.terminate()
        process.stdout.buffer.read()
        assert process.wait() == 143
    assert json.loads(Path("stats").read_text())["generated_tokens"] < 8000


def test_a_bad_prompt_is_named(model):
    args = ["generate", "-m", model, "--max-model-len", 16, "fine", "word " * 20]
    result = lockstep(*args, status=1)
    assert "prompt 2: " in result.stderr and result.stdout


def test_flags_mean_what_row_fields_mean(model):
    fields = {"n": 2, "temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0.01}
    fields |= {"max_tokens": 10, "min_tokens": 2, "logprobs": 2, "prompt_logprobs": 1}
    fields |= {"repetition_penalty": 1.1, "presence_penalty": -0.5, "frequency_penalty": 0.1}
    flags = [
        word for key, value in fields.items() for word in ("--" + key.replace("_", "-"), value)
    ]
    fields |= {"stop": ["[a,b]", "e"], "include_stop_str_in_output": True, "ignore_eos": True}
    flags += ["--stop", "[a,b]", "--stop", "e", "--include-stop-str-in-output", "--ignore-eos"]
    fields |= {"stop_token_ids": [5, 6], "logit_bias": {1: 9, 2: 9, 5: 8}}
    flags += ["--stop-token-ids", "5,6", "--logit-bias", "1:9,2:9", "--logit-bias", '{"5": 8}']
    fields |= {"skip_special_tokens": False}
    flags += ["--no-skip-special-tokens"]
    rows = [{"prompt": f"Row {i}"} for i in range(8)]
    common = ["-m", model, "--seed", 3]
    assert generate(rows, *common, *flags) == generate([row | fields for row in rows], *common)


def test_chat_makes_a_prompt_a_message(model):
    rows = [{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}]
    text, chat = generate(rows, "-m", model, "--chat", "--max-tokens", 1)
    assert text["prompt_token_ids"] == chat["prompt_token_ids"]


def test_a_bar_with_a_rate_shows_only_on_a_terminal(model):
    args = ["generate", "-m", model, "-i", ROOT / "examples/prompts.jsonl", "--overwrite"]
    args += ["-o", "out", "--max-tokens", 8]
    assert "/12 rows, " in terminal_output(command(*args))
    assert "\x1b" not in lockstep(*args).stderr


def test_info_plans_a_layout_from_the_config_alone():
    assert "plan" not in json.loads(lockstep("info", "--json").stdout)
    args = ["info", "-m", ROOT / "bench/shapes/smollm2-135m", "--tensor-parallel-size", 2]
    plan = json.loads(lockstep(*args, "--json").stdout)["plan"]
    assert plan["parameters"] == 134_515_008
    assert sorted(rank["query_heads"] for rank in plan["ranks"]) in ([4, 5], [3, 6])
    assert "DP 1 x TP 2" in lockstep(*args).stdout


def bench(*args):
    report = lockstep("bench", "engine", "--load-format", "dummy", "--json", *args).stdout
    return json.loads(report)


def test_bench_engine_runs_every_workload_on_fresh_prompts(model):
    config = json.loads((model / "config.json").read_text()) | {"vocab_size": 1000}
    Path("config.json").write_text(json.dumps(config))
    report = bench("-m", ".", "--repeats", 2, "--dp", 2)
    results = report["workloads"]
    assert list(results) == ["prefill", "decode1", "decode8", "decode64", "rollout", "group"]
    for name in ("prefill", "rollout", "group"):
        assert len(results[name]["runs"]) == 2 and results[name]["tokens_per_second"] > 0
    assert report["cached_tokens"] == 0
    assert min(report["roofline"].values()) > 0

    args = ["-m", ".", "--load-format", "dummy", "--workloads", "decode8,rollout"]
    cramped = lockstep("bench", "engine", *args, "--max-num-seqs", 2, "--repeats", 1)
    assert "rollout" in cramped.stdout and "group" not in cramped.stdout
    assert "never all ran at once" in cramped.stderr
    assert "attention" in cramped.stdout and "roofline" in cramped.stdout


def test_bench_engine_counts_the_memory_of_its_workers():
    shape = ROOT / "bench/shapes/smollm2-135m"
    report = bench(
        "-m", shape, "--workloads", "decode1", "--repeats", 1, "--dp", 2, "--no-roofline"
    )
    assert report["workloads"]["decode1"]["tokens_per_second"] > 0
    assert report["weight_bytes"] == pytest.approx(
        2 * 134_515_008, rel=0.01
    )  # They share one copy.
    assert report["peak_kv_bytes"] >= 256 * 30 * 2 * 3 * 64 * 2
    assert report["peak_resident_bytes"] > report["weight_bytes"]


def test_bench_engine_counts_the_work_of_each_op():
    shape = ROOT / "bench/shapes/smollm2-135m"
    report = bench("-m", shape, "--workloads", "prefill", "--repeats", 1, "--no-roofline")
    ops = {op["op"]: op for op in report["workloads"]["prefill"]["ops"]}
    # The last layer's MLP takes only the row that draws a token.
    assert ops["gate and up"]["flops"] == 2 * 576 * 2 * 1536 * (29 * 512 + 1)
    assert ops["gate and up"]["bytes"] == 2 * 576 * 2 * 1536 * 30


def test_a_trace_has_a_timeline_for_every_rank(model):
    layout = ["-m", model, "--tp", 2, "--dp", 2, "--max-tokens", 3, "--ignore-eos"]
    generate([{"prompt": "a b c d e f"}] * 2, *layout, "--trace", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    for rank in range(4):
        ops = [event for event in events if event["pid"] == rank and event["ph"] == "X"]
        assert {"linear", "attention", "collective"} <= {op["name"] for op in ops}
        assert [op["name"] for op in ops].count("sample") == 3
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.002 for a, b in itertools.pairwise(ops))

    refusal = lockstep("generate", "x", *layout, "--trace", "nowhere/trace.json", status=2).stderr
    assert "the trace cannot be written" in refusal


@pytest.mark.long
def test_under_torchrun_only_the_first_process_does_the_io(model):
    args = ["generate", "-m", model, "--seed", 1, "--max-tokens", 4, "--logprobs", 0, "a", "b"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    with running(torchrun + command(*args, "--external-launcher", "--tp", 2, "--dp", 2)) as job:
        printed, errors = job.communicate(timeout=300)
    assert job.returncode == 0, errors
    assert printed == lockstep(*args).stdout
