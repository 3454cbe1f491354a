"""The hub client, against a mock hub and against huggingface_hub."""

import json
import os
import random
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from support.mock_hub import MockHub, etag
from support.paths import BIN, DEFAULT_MODEL
from support.processes import running, terminal_output, wait_until

WEIGHTS = random.Random(0).randbytes(200_000)
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": WEIGHTS}
FETCH_ALL = [BIN / "fetch_model", MockHub.repo, "all"]


@pytest.fixture
def hub(tmp_path):
    with MockHub(FILES | {"pytorch_model.bin": b"unwanted"}) as hub:
        hub.env = hub.environment(tmp_path)
        yield hub


def run(env, name=MockHub.repo, files="all", revision="main"):
    command = [BIN / "fetch_model", name, files, revision]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=300
    )


def fetch(env, **options):
    result = run(env, **options)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout)


def refusal(env, **options):
    result = run(env, **options)
    assert result.returncode == 2, result.stderr
    return result.stderr


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_fetches_only_what_is_needed(hub):
    assert set(contents(fetch(hub.env, files="config"))) == {"config.json"}
    assert set(contents(fetch(hub.env, files="tokenizer"))) == {"config.json", "tokenizer.json"}
    assert contents(fetch(hub.env)) == FILES


def test_the_image_processor_comes_only_with_a_vision_model(hub):
    hub.files["preprocessor_config.json"] = b"{ }"
    assert contents(fetch(hub.env)) == FILES
    hub.commit, hub.files["config.json"] = "b" * 40, b'{"vision_config": {}}'
    assert "preprocessor_config.json" in contents(fetch(hub.env, files="tokenizer"))


def test_an_adapter_has_files_of_its_own(hub):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": WEIGHTS[:99]}
    assert "has no adapter_config.json" in refusal(hub.env, files="adapter")
    hub.commit, hub.files = "b" * 40, adapter
    assert contents(fetch(hub.env, files="adapter")) == adapter


def test_a_warm_start_costs_one_request(hub):
    cold = fetch(hub.env)
    hub.requests.clear()
    assert fetch(hub.env) == cold
    assert [request.method for request in hub.requests] == ["HEAD"]


def test_a_new_commit_reuses_unchanged_blobs(hub):
    fetch(hub.env)
    hub.commit, hub.files["config.json"] = "b" * 40, b"{ }"
    snapshot = fetch(hub.env)
    assert snapshot.name == hub.commit
    assert contents(snapshot) == FILES | {"config.json": b"{ }"}
    assert hub.downloads() == [None]
    assert fetch(hub.env | {"HF_HUB_OFFLINE": "1"}) == snapshot


@pytest.mark.parametrize("files", ["config", "tokenizer"])
def test_a_part_of_a_new_commit_leaves_the_whole_old_one_in_use(hub, files):
    old = fetch(hub.env)
    hub.commit = "b" * 40
    assert fetch(hub.env, files=files).name == hub.commit
    assert (old.parents[1] / "refs/main").read_text() == old.name
    assert fetch(hub.env | {"HF_HUB_OFFLINE": "1"}) == old


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub):
    old = fetch(hub.env)
    hub.commit, hub.refs = "b" * 40, ["refs/pr/1"]
    new = fetch(hub.env, revision="refs/pr/1")
    assert new.name == (old.parents[1] / "refs/refs/pr/1").read_text() == hub.commit
    assert (old.parents[1] / "refs/main").read_text() == old.name
    hub.requests.clear()
    assert fetch(hub.env, revision=old.name) == old and hub.requests == []
    assert "has no revision v2" in refusal(hub.env, revision="v2")
    assert "is no branch, tag or commit" in refusal(hub.env, revision="../main")


def test_fetches_the_other_files_that_change_results(hub):
    del hub.files["model.safetensors"]
    hub.files["config.json"] = b'{"transformers_weights": "other.safetensors"}'
    wanted = [
        "additional_chat_templates/tool_use.jinja",
        "adapter_config.json",
        "other.safetensors",
    ]
    hub.files |= {name: name.encode() for name in wanted}
    assert contents(fetch(hub.env)).keys() == {"config.json", "tokenizer.json", *wanted}


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_stray_404_is_not_taken_for_absence(hub, is_mirror):
    name = "generation_config.json"
    hub.files[name], hub.is_mirror, hub.stray_404s = b"{ }", is_mirror, [name] * 5
    assert f"HTTP 404 for {name}" in refusal(hub.env)
    assert contents(fetch(hub.env)) == FILES | {name: b"{ }"}


def test_a_partly_filled_cache_does_not_pass_for_a_whole_one(hub):
    name = "generation_config.json"
    hub.files[name] = b"{ }"
    snapshot, offline = fetch(hub.env), hub.env | {"HF_HUB_OFFLINE": "1"}
    assert run(offline).stderr == ""
    (snapshot / name).resolve().unlink()
    assert f"lacks {name}" in refusal(offline)
    (snapshot / name).unlink()
    assert f"goes without them: {name}." in run(offline).stderr

    tree = snapshot.parents[1] / f"trees/{hub.commit}.json"
    tree.parent.mkdir()
    tree.write_text(json.dumps({"format_version": 1, "files": {name: {} for name in hub.files}}))
    assert f"lacks {name}" in refusal(offline)
    assert name in contents(fetch(hub.env))


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_waits_as_long_as_the_rate_limit_asks(hub, header):
    hub.outages = [(429, header)]
    result = run(hub.env)
    assert result.returncode == 0 and "HTTP 429; trying again in 1 s" in result.stderr
    assert hub.requests[1].time - hub.requests[0].time >= 1


def test_does_not_wait_for_hours(hub):
    hub.outages = [(429, {"Retry-After": 7200})]
    assert "left alone for 7200 s" in refusal(hub.env)


def test_variables_in_the_caches_path_are_expanded_as_python_does(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    monkeypatch.setenv("JOB", "7")
    home = "$SCRATCH/${JOB}x-$JOB-$NO_SUCH_VARIABLE-${JOB-$"
    snapshot = fetch(hub.env | {"HF_HOME": home, "HF_HUB_CACHE": ""})
    assert snapshot.parents[2] == Path(os.path.expandvars(home)) / "hub"


def with_shards(hub, shards):
    del hub.files["model.safetensors"]
    index = {"weight_map": {f"tensor{i}": name for i, name in enumerate(shards)}}
    hub.files |= shards | {"model.safetensors.index.json": json.dumps(index).encode()}


def test_fetches_the_shards_that_the_index_names(hub):
    shards = {"1 #?.safetensors": b"one", "sub/2.safetensors": b"two"}
    with_shards(hub, shards)
    assert shards.items() <= contents(fetch(hub.env)).items()


def test_fetches_shards_that_lie_beside_a_single_file_to_compare_them(hub):
    with_shards(hub, {"1.safetensors": b"one", "gone.safetensors": b""})
    del hub.files["gone.safetensors"]
    hub.files |= FILES
    assert {"1.safetensors", "model.safetensors"} <= contents(fetch(hub.env)).keys()


def test_no_name_from_the_server_leaves_the_cache(hub):
    with_shards(hub, {"../../escape.safetensors": b"x"})
    assert "outside the model's folder" in refusal(hub.env)
    hub.commit, hub.etags["config.json"] = "b" * 40, "../escape"
    assert "no usable ETag" in refusal(hub.env)
    hub.commit = "../escape"
    assert "names no commit" in refusal(hub.env)


def test_names_what_is_missing(hub):
    assert "org/typo is neither a folder nor a model" in refusal(hub.env, name="org/typo")
    del hub.files["model.safetensors"]
    assert "has no model.safetensors" in refusal(hub.env)
    del hub.files["config.json"]
    assert "has no config.json" in refusal(hub.env)


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut"], [None, "bytes=100000-"]),
        (["cut", "ignore range"], [None, "bytes=100000-"]),
        (["cut", "corrupt"], [None, "bytes=100000-", None]),
        (["cut"] * 6, [None] + [f"bytes={200_000 - (100_000 >> i)}-" for i in range(6)]),
    ],
)
def test_resumes_and_checks_a_broken_download(hub, faults, ranges):
    hub.faults = list(faults)
    hub.outages = [503, 429]
    assert contents(fetch(hub.env)) == FILES
    assert hub.downloads() == ranges


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_content_with_the_wrong_hash_never_enters_the_cache(hub, name):
    hub.etags[name] = etag(name, b"other")
    assert f"{name} does not match its hash" in refusal(hub.env)
    assert not list(Path(hub.env["HF_HUB_CACHE"]).glob(f"*/blobs/{hub.etags[name]}"))


def test_a_silent_server_times_out(hub):
    hub.faults = ["stall"]
    assert contents(fetch(hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "1"})) == FILES


def test_a_waiting_process_takes_over_from_a_killed_one(hub):
    hub.faults = ["stall"]
    blobs = Path(hub.env["HF_HUB_CACHE"]) / "models--org--model/blobs"
    with running(FETCH_ALL, hub.env) as first:
        assert hub.stalled.wait(60)
        wait_until(lambda: [p.stat().st_size for p in blobs.glob("*.incomplete")] == [100_000])
        with running(FETCH_ALL, hub.env | {"LOCKSTEP_LOG_LEVEL": "info"}) as second:
            assert "waiting for another process" in second.stderr.readline()
            first.kill()
            assert contents(Path(second.communicate(timeout=60)[0])) == FILES
    assert hub.downloads() == [None, "bytes=100000-"]


def test_waits_for_the_lock_that_huggingface_hub_takes(hub):
    locks = Path(hub.env["HF_HUB_CACHE"]) / ".locks/models--org--model"
    locks.mkdir(parents=True)
    lock = FileLock(locks / f"{etag('model.safetensors', WEIGHTS)}.lock")
    lock.acquire()
    with running(FETCH_ALL, hub.env | {"LOCKSTEP_LOG_LEVEL": "info"}) as process:
        assert "waiting for another process" in process.stderr.readline()
        assert hub.downloads() == []
        lock.release()
        assert process.wait(60) == 0


def test_the_token_goes_to_the_hub_alone(hub, tmp_path):
    hub.token = "hf_secret"
    assert "Access is gated); if it is private or gated, set HF_TOKEN" in refusal(hub.env)
    (tmp_path / "token").write_text("hf_secret\n")
    assert "your token has access" in refusal(hub.env | {"HF_TOKEN": "hf_other"})
    assert contents(fetch(hub.env)) == FILES
    to_storage = [request for request in hub.requests if request.server == "storage"]
    assert to_storage and "hf_secret" not in str(to_storage)


def test_offline_and_without_a_network(hub):
    offline = hub.env | {"HF_HUB_OFFLINE": "true"}
    fetch(hub.env, files="tokenizer")
    assert "HF_HUB_OFFLINE is set" in refusal(offline)
    snapshot = fetch(hub.env)
    hub.requests.clear()
    assert fetch(offline) == snapshot
    assert hub.requests == []

    hub.__exit__()
    result = run(hub.env)
    assert Path(result.stdout) == snapshot and "using the cached copy" in result.stderr
    assert f"cannot be fetched from {hub.url}" in refusal(hub.env, name="org/other")


def test_a_bar_shows_only_on_a_terminal(hub, tmp_path):
    assert "% [" in terminal_output(FETCH_ALL, hub.env | {"HF_HUB_DISABLE_PROGRESS_BARS": "0"})
    assert run(hub.environment(tmp_path / "second")).stderr == ""


def test_trusts_the_authority_that_the_usual_variables_name(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=hub"
    request += f" -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(request.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    unset = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"], "")
    with MockHub(FILES, tls) as hub:
        assert "certificate" in refusal(hub.environment(tmp_path) | unset)
        for name in unset:
            env = hub.environment(tmp_path / name) | unset | {name: str(certificate)}
            assert contents(fetch(env)) == FILES


def test_huggingface_hub_reads_our_cache(tmp_path):
    import huggingface_hub as hf

    snapshot = fetch({"HF_HUB_CACHE": str(tmp_path)}, name=DEFAULT_MODEL, files="tokenizer")
    cache = {"repo_id": DEFAULT_MODEL, "cache_dir": tmp_path}
    found = hf.hf_hub_download(filename="tokenizer.json", local_files_only=True, **cache)
    assert Path(found) == snapshot / "tokenizer.json"
    assert hf.try_to_load_from_cache(filename="chat_template.json", **cache) is hf._CACHED_NO_EXIST
    report = hf.scan_cache_dir(tmp_path)
    assert [repo.repo_id for repo in report.repos] == [DEFAULT_MODEL] and not report.warnings


def test_we_read_the_cache_of_huggingface_hub(default_model):
    assert fetch({"HF_HUB_OFFLINE": "1"}, name=DEFAULT_MODEL) == default_model
    assert fetch({}, name=DEFAULT_MODEL) == default_model


def test_huggingface_hub_agrees_that_the_mock_is_a_hub(hub):
    script = "import huggingface_hub as hf\n"
    script += f"for name in {list(FILES)}: hf.hf_hub_download('{hub.repo}', name)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | hub.env, check=True)
    hub.requests.clear()
    assert contents(fetch(hub.env)) == FILES
    assert {request.method for request in hub.requests} == {"HEAD"}


@pytest.mark.long
def test_downloads_the_default_model(tmp_path, default_model):
    snapshot = fetch({"HF_HUB_CACHE": str(tmp_path)}, name=DEFAULT_MODEL)
    assert contents(snapshot).items() <= contents(default_model).items()
