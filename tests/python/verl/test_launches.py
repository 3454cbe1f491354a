"""Starts the trainers. The checks are in on_ranks/, which every rank runs with its own pytest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import tiny_adapters, tiny_models, tiny_vlm
from support.hosts import two_hosts
from support.paths import PACKAGES, ROOT
from support.processes import running

ON_RANKS = Path(__file__).parent / "on_ranks"
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(str, [PACKAGES, ROOT / "tests"])),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, default_model):
    """Folders of tiny models, of which "worded" has a real tokenizer, and adapters for "llama"."""
    root = tmp_path_factory.mktemp("models")
    for name in ("llama", "qwen3", "deepseek-v3"):
        tiny_models.save_model(name, root / name)
    tiny_adapters.save_adapters(tiny_models.make_model("llama"), root)
    tiny_vlm.save_vlm(root / "vlm")
    tokenizer = transformers.AutoTokenizer.from_pretrained(default_model)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(root / "worded")
    model = tiny_models.make_model("llama-biases")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight.normal_(std=0.2)
    model.save_pretrained(root / "worded")
    return root


def torchrun(ranks, *arguments, master="127.0.0.1:0"):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    if master:
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={master}", "--local-addr=127.0.0.1"]
    return [*command, *map(str, arguments)]


def checks(*files):
    return ["-xq", "-p", "no:cacheprovider", *(ON_RANKS / file for file in files)]


def forked(ranks, *files):
    return [sys.executable, "-m", "support.forked_ranks", str(ranks), *checks(*files)]


def finish(process, status=0, timeout=600):
    try:
        output, log = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # Unlike a kill, this makes torchrun end its ranks.
        pytest.fail("".join(["the job hangs\n", *process.communicate()]))
    assert process.returncode == status, output + log
    return output


def run(command, models, **options):
    with running(command, ENVIRONMENT | {"MODELS": str(models)}) as process:
        return finish(process, **options)


def test_two_ranks(models):
    files = ["weights.py", "experts.py", "generation.py", "errors.py", "adapters.py", "images.py"]
    run(forked(2, *files, "emulated_gpus.py"), models)


def test_three_ranks(models):
    run(forked(3, "weights.py"), models)


def test_two_engines_on_four_ranks(models):
    run(forked(4, "two_engines.py"), models)


@pytest.mark.long
def test_the_other_checks_on_three_ranks(models):
    files = ["experts.py", "generation.py", "errors.py", "adapters.py", "images.py"]
    run(forked(3, *files), models)


def test_two_hosts(models):
    environment = ENVIRONMENT | {"MODELS": str(models), "GLOO_SOCKET_IFNAME": "wire"}
    with two_hosts() as hosts:
        launch = ["--nnodes=2", f"--master-addr={hosts[0].address}", "--master-port=29500"]
        first, second = (
            host.command(*torchrun(1, *launch, f"--node-rank={node}", master=None))
            + ["-m", "pytest", *checks("two_hosts.py")]
            for node, host in enumerate(hosts)
        )
        with running(first, environment) as a, running(second, environment) as b:
            finish(a)
            finish(b)


def test_the_peers_of_a_killed_rank_get_an_error_that_names_it(models, tmp_path):
    run(torchrun(4, ON_RANKS / "killed.py", models / "llama", tmp_path), models, status=1)
    for survivor, victim in ((1, 0), (2, 3)):
        pid = (tmp_path / f"{victim}.pid").read_text()
        assert f"(pid {pid} " in (tmp_path / f"{survivor}.error").read_text()
