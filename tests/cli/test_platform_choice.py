"""--platform auto, the line that points out a GPU, and the platform of a resumed job."""

import json
from pathlib import Path

import pytest
from support.cli import lockstep, to_jsonl
from support.mock_cuda import MOCK_GPU, MOCK_WITHOUT_A_DEVICE, without_plugins
from support.paths import BUILD

OUT, SIDE = Path("out"), Path("out.resume")


def lines_about_platforms(result):
    return [line for line in result.stderr.splitlines() if "platform" in line]


def one_token(model, *flags, **options):
    return lockstep("generate", "-m", model, "--max-tokens", 1, "a", *flags, **options)


@pytest.fixture
def gpu_host(monkeypatch):
    """The environment of a host with an NVIDIA GPU's device files."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("dev").mkdir()
    for name in ("nvidiactl", "nvidia-uvm", "nvidia3"):
        Path("dev", name).touch()
    return {"LOCKSTEP_DEV_DIR": "dev"}


@pytest.mark.parametrize(
    ("env", "flags", "chosen", "reason"),
    [
        (MOCK_GPU, [], "cuda", "a GPU can run this job"),
        (MOCK_GPU, ["--tp", 2], "cuda", "a GPU can run this job"),
        (MOCK_GPU, ["--dtype", "float32"], "cpu", "has no float32"),
        (MOCK_GPU, ["--quantization", "int8"], "cpu", "has no int8"),
        (MOCK_GPU, ["--backend", "shm"], "cpu", "the backend shm"),
        (MOCK_GPU | {"LOCKSTEP_MOCK_GPU_BYTES": "4096"}, [], "cpu", "does not fit in memory"),
        (MOCK_WITHOUT_A_DEVICE, [], "cpu", "finds no device"),
    ],
)
def test_auto_logs_its_choice_and_the_reason_once(model, gpu_host, env, flags, chosen, reason):
    flags, env = ["--platform", "auto", *flags], env | gpu_host
    (line,) = lines_about_platforms(one_token(model, *flags, "--stats", "stats", env=env))
    assert f"auto is {chosen}: " in line and reason in line
    assert (json.loads(Path("stats").read_text())["kernel_set"] == "mock") == (chosen == "cuda")
    report = json.loads(lockstep("info", "--json", "-m", model, *flags, env=env).stdout)
    assert report["plan"]["platform"] == chosen


def test_without_the_plugin_auto_takes_no_other_and_cuda_is_refused(model, tmp_path):
    env = without_plugins(tmp_path) | {"LOCKSTEP_PLUGIN_PATH": str(BUILD / "tests/platforms")}
    (line,) = lines_about_platforms(one_token(model, "--platform", "auto", env=env))
    assert "auto is cpu: this build lacks the plugin cuda" in line
    assert "finds nvcc" in one_token(model, "--platform", "cuda", env=env, status=2).stderr


def test_a_damaged_model_is_an_error_and_no_reason_for_a_choice(model_copy):
    (model_copy / "config.json").write_text("{}")
    refusal = one_token(model_copy, "--platform", "auto", env=MOCK_GPU, status=2)
    assert "config.json" in refusal.stderr and "auto is" not in refusal.stderr


def test_an_engine_on_the_cpu_points_out_a_gpu(model, gpu_host, tmp_path):
    (line,) = lines_about_platforms(one_token(model, "--tp", 2, env=gpu_host | MOCK_GPU))
    assert "--platform cuda" in line and "lacks" not in line
    (line,) = lines_about_platforms(one_token(model, env=gpu_host | without_plugins(tmp_path)))
    assert "--platform cuda" in line and "lacks the plugin" in line


def test_no_gpu_is_pointed_out_that_is_hidden_absent_or_in_use(model, gpu_host):
    env = gpu_host | MOCK_GPU
    assert not lines_about_platforms(one_token(model, "--platform", "cuda", env=env))
    for hidden in ("", "-1"):
        result = one_token(model, env=env | {"CUDA_VISIBLE_DEVICES": hidden})
        assert not lines_about_platforms(result)
    Path("dev/nvidia3").unlink()
    assert not lines_about_platforms(one_token(model, env=env))


@pytest.fixture
def job(model):
    rows = [{"prompt": f"Row {index}", "max_tokens": 3, "logprobs": 0} for index in range(4)]
    Path("in.jsonl").write_text(to_jsonl(rows))
    return ["generate", "-m", model, "-i", "in.jsonl", "-o", OUT, "--resume"]


def run_and_cut(job, env):
    """Returns the whole output and the recorded platform, and leaves the first row."""
    lockstep(*job, "--platform", "auto", env=env)
    whole = OUT.read_text()
    OUT.write_text(whole.splitlines(keepends=True)[0])
    return whole, json.loads(SIDE.read_text().splitlines()[0])["platform"]


@pytest.mark.parametrize("flags", [[], ["--platform", "auto"]], ids=str)
@pytest.mark.parametrize(("env", "platform"), [(MOCK_GPU, "cuda"), (MOCK_WITHOUT_A_DEVICE, "cpu")])
def test_a_resumed_job_keeps_its_platform(job, env, platform, flags):
    whole, recorded = run_and_cut(job, env)
    assert recorded == platform
    assert "after 1 rows" in lockstep(*job, *flags, env=MOCK_GPU).stderr
    assert OUT.read_text() == whole


def test_a_job_is_never_resumed_on_another_platform(job):
    run_and_cut(job, MOCK_GPU)
    before = OUT.read_text()
    refusal = lockstep(*job, "--platform", "cpu", env=MOCK_GPU, status=2).stderr
    assert 'platform was "cuda" and is now "cpu"' in refusal
    for flags in ([], ["--platform", "auto"]):
        refusal = lockstep(*job, *flags, env=MOCK_WITHOUT_A_DEVICE, status=2).stderr
        assert "the job's platform, cuda: the platform cuda finds no device" in refusal
    assert OUT.read_text() == before
