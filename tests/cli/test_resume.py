"""However a job is cut, --resume ends with the bytes of an unbroken run."""

import json
import os
import platform
import random
import resource
import shutil
import signal
from pathlib import Path

import pytest
from support.cli import command, lockstep, plan, to_jsonl
from support.paths import LONG
from support.processes import running, wait_until

ROWS = [{"prompt": f"Row {i}", "max_tokens": 1 + i % 7, "logprobs": 1} for i in range(40)]
LINES = to_jsonl(ROWS).splitlines(keepends=True)
OUT, SIDE = Path("out"), Path("out.resume")


@pytest.fixture
def job(model):
    Path("in.jsonl").write_text("".join(LINES))
    return ["generate", "-m", model, "-i", "in.jsonl", "-o", OUT]


def unbroken(model):
    """The output of one run with the seed that the cut job drew."""
    seed = json.loads(SIDE.read_text().splitlines()[0])["seed"]
    return lockstep("generate", "-m", model, "-i", "in.jsonl", "--seed", seed).stdout


def feed(process, lines):
    print("".join(lines), end="", file=process.stdin, flush=True)


def wait_for_rows(count):
    wait_until(lambda: OUT.exists() and OUT.read_bytes().count(b"\n") >= count)


@pytest.mark.parametrize(
    ("cut", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_after_a_signal(model, job, cut, status):
    # The pipe keeps the job from ending before the signal comes.
    piped = [*job, "-i", "-", "--resume"]
    with running(command(*piped, "--tp", 2)) as process:
        feed(process, LINES[:30])
        wait_for_rows(10)
        process.send_signal(cut)
        assert process.wait(60) == status
    lockstep(*piped, "--dp", 2, "--stats", "stats", input="".join(LINES))
    assert OUT.read_text() == unbroken(model)
    stats = json.loads(Path("stats").read_text())
    assert stats["resumed_rows"] >= 10
    assert sum(stats["requests_per_replica"]) == len(ROWS) - stats["resumed_rows"]


def test_after_a_full_disk(model, job):
    with running(command(*job, "-i", "-")) as process:
        feed(process, LINES[:5])
        wait_for_rows(5)
        limit = OUT.stat().st_size + 3001
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        feed(process, LINES[5:])
        assert process.wait(60) == 3
        assert "cannot write out: File too large" in process.stderr.read()
    assert OUT.stat().st_size == limit
    lockstep(*job, "--resume")
    assert OUT.read_text() == unbroken(model)


def test_a_full_device_is_an_error(job):
    assert "No space left" in lockstep(*job, "-o", "/dev/full", status=3).stderr


def test_statistics_that_cannot_be_written_hide_no_earlier_failure(job):
    os.symlink("/dev/full", "stats")
    errors = lockstep(*job, "-o", "/dev/full", "--stats", "stats", status=3).stderr.splitlines()
    assert "cannot write stats" in errors[-2] and "cannot write /dev/full" in errors[-1]


def test_after_a_cut_at_any_byte_of_either_file(job):
    lockstep(*job)
    whole, side = OUT.read_bytes(), SIDE.read_bytes()
    choose = random.Random(0).randrange
    header = side.index(b"\n") + 1
    cuts = [(0, header), (len(whole) - 1, len(side)), (len(whole), len(side))]
    cuts += [(choose(len(whole)), choose(header, len(side))) for _ in range(200 if LONG else 4)]
    for kept, kept_side in cuts:
        OUT.write_bytes(whole[:kept] + b"\0" * choose(3))
        SIDE.write_bytes(side[:kept_side])
        lockstep(*job, "--resume")
        assert (OUT.read_bytes(), SIDE.read_bytes()) == (whole, side)


def test_the_status_counts_rows_that_failed_before(job):
    Path("in.jsonl").write_text('{"broken\n' + "".join(LINES[:3]))
    lockstep(*job, status=1)
    whole = OUT.read_bytes()
    OUT.write_bytes(whole[:-10])
    assert "1 of 4 rows failed" in lockstep(*job, "--resume", status=1).stderr
    assert OUT.read_bytes() == whole


def test_what_would_change_the_bits_is_refused(job, model_copy):
    lockstep(*job, "--seed", 1)
    whole = OUT.read_bytes()
    OUT.write_bytes(whole[:-10])

    def refusal(*args, **options):
        stderr = lockstep(*job, "--resume", *args, status=2, **options).stderr
        assert OUT.read_bytes() == whole[:-10]
        return stderr

    assert "seed was 1 and is now 2" in refusal("--seed", 2)
    assert "temperature was 1.0 and is now 0.5" in refusal("--temperature", 0.5)
    assert "chat was false" in refusal("--chat")
    assert "prompt_key was" in refusal("--prompt-key", "prompt")
    assert "keep_prompt was" in refusal("--keep-prompt")
    assert "add_generation_prompt was" in refusal("--no-add-generation-prompt")
    assert "dtype was" in refusal("--dtype", "float32")
    assert "quantization was" in refusal("--quantization", "int8")
    assert "max_model_len was" in refusal("--max-model-len", 99)
    assert "kv_cache_tokens was null and is now 64" in refusal("--kv-cache-tokens", 64)
    assert "load_format was" in refusal("--load-format", "dummy")
    assert "logprobs_mode was" in refusal("--logprobs-mode", "processed_logprobs")
    if json.loads(lockstep("info", "--json").stdout)["kernel_set"] != "portable":
        assert "kernel_set was" in refusal(env={"LOCKSTEP_CPU_ISA": "portable"})

    Path("other.jsonl").write_text("".join(LINES[:-1]) + LINES[0])
    assert "the input has other rows" in refusal("-i", "other.jsonl")
    assert "line 3 of the input" in refusal("-i", "-", input="".join(LINES[:2] + LINES[3:]))
    assert "more rows than the input" in refusal("-i", "-", input=LINES[0])

    retrained = shutil.copytree(model_copy, "retrained")
    weights = bytearray(Path(retrained, "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    Path(retrained, "model.safetensors").write_bytes(weights)
    assert "the model's model.safetensors is another" in refusal("-m", retrained)

    lockstep(*job, "--resume", "-m", model_copy, "--dtype", "bfloat16", "--temperature", 1)
    assert OUT.read_bytes() == whole


@pytest.mark.parametrize(
    ("first", "then", "status"),
    [
        (["--kv-cache-tokens", 64], ["--kv-cache-tokens", 64, "--tp", 2], 0),
        (["--kv-cache-tokens", 64], [], 2),
        (["--kv-cache-tokens", 8192], [], 0),
        (["--logit-bias", "5:-inf"], ["--logit-bias", "5:-inf"], 0),
        (["--logit-bias", "5:-inf"], ["--logit-bias", "6:-inf"], 2),
    ],
)
def test_a_small_cache_and_banned_tokens_must_stay_the_same(job, first, then, status):
    lockstep(*job, *first)
    lockstep(*job, *then, "--resume", status=status)


@pytest.mark.serial
def test_a_share_of_the_memory_that_shrinks_the_cache_must_stay_the_same(model, job):
    sizes = plan(model)
    available = json.loads(lockstep("info", "--json").stdout)["available_memory_bytes"]
    (rank,) = sizes["ranks"]
    tokens = sizes["max_model_len"] // 2
    needed = rank["weight_bytes"] + rank["scratch_bytes"] + tokens * rank["kv_bytes_per_token"]
    lockstep(*job, "--gpu-memory-utilization", needed / available)
    assert "kv_cache_tokens was" in lockstep(*job, "--resume", status=2).stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm's kernels have other bits")
@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_job_that_version_0_1_0_began_ends_as_it_would_have(name):
    """That version wrote the folder's output and side file, with these flags."""
    folder = Path(__file__).parent / "version_0_1_0"
    whole = (folder / "out.jsonl").read_bytes()
    Path(name).write_bytes(whole[: whole.index(b"\n") + 9])
    shutil.copy(folder / "out.jsonl.resume", f"{name}.resume")
    job = ["-m", folder / "model", "-i", folder / "in.jsonl", "-o", name, "--resume"]
    job += "--load-format dummy --chat --max-tokens 4 --logprobs 0".split()
    lockstep("generate", *job, env={"LOCKSTEP_CPU_ISA": "portable"})
    assert Path(name).read_bytes() == whole


def as_version_0_1_0_wrote_it():
    manifest, *rest = SIDE.read_text().splitlines(keepends=True)
    manifest = json.loads(manifest)
    del manifest["add_generation_prompt"]
    manifest["model_files"].pop("additional_chat_templates/tool_use.jinja", None)
    SIDE.write_text(json.dumps(manifest) + "\n" + "".join(rest))


def test_the_template_for_tools_is_recorded_as_it_was_not_in_version_0_1_0(model_copy):
    template = model_copy / "additional_chat_templates/tool_use.jinja"
    template.parent.mkdir()
    template.write_text("one")
    job = ["generate", "-m", model_copy, "-o", OUT, "--max-tokens", 1, "--resume", "x"]
    lockstep(*job)
    template.write_text("another")
    assert "tool_use.jinja is another" in lockstep(*job, status=2).stderr
    as_version_0_1_0_wrote_it()
    lockstep(*job)


def test_a_job_keeps_its_length_but_not_a_rope_that_version_0_1_0_misread(model_copy):
    config = json.loads((model_copy / "config.json").read_text())
    config |= {"rope_scaling": {}, "rope_parameters": {"rope_theta": 500}}
    (model_copy / "config.json").write_text(json.dumps(config))
    job = ["generate", "-m", model_copy, "-o", OUT, "--max-tokens", 1, "--resume", "x"]
    lockstep(*job, "--max-model-len", 99)
    lockstep(*job)
    as_version_0_1_0_wrote_it()
    assert "misread rope_scaling" in lockstep(*job, status=2).stderr


def test_an_edited_output_or_a_later_format_is_refused(job):
    lockstep(*job)
    OUT.write_text(OUT.read_text().split("\n", 1)[1])
    assert "its line 1 is not row 0" in lockstep(*job, "--resume", status=2).stderr
    SIDE.write_text('{"format_version":2}\n')
    assert "format_version was 2" in lockstep(*job, "--resume", status=2).stderr
