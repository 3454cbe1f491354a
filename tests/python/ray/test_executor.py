"""`distributed_executor_backend="ray"`, on two nodes that share no memory."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import lockstep
from support.environments import environment
from support.mock_cuda import MOCK_GPU
from support.paths import ROOT
from support.processes import running, wait_until
from support.ray_cluster import ray_cluster, workers_under

from lockstep import LLM, InvalidArgument

DRIVERS = Path(__file__).with_name("drivers.py")
COMMAND = [sys.executable, "-m", "lockstep"]
ON_RAY = ["--distributed-executor-backend", "ray"]
JOB = ["generate", "-i", ROOT / "examples/prompts.jsonl", *"--seed 1 --logprobs 2 -n 2".split()]
# With one CPU on the head, a second rank is on the other node.
NODES = [{"num_cpus": 1, "num_gpus": 2}, {"num_cpus": 3, "num_gpus": 2}]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(*NODES, env=MOCK_GPU) as started:
        yield started


def workers(cluster):
    return [pid for node in cluster.nodes for pid in workers_under(node.process.pid)]


def node_pids(cluster):
    return {"NODE_PIDS": " ".join(str(node.process.pid) for node in cluster.nodes)}


def started_driver(cluster, name, model):
    command = cluster.command(sys.executable, DRIVERS, name, model)
    return running(command, cluster.env | node_pids(cluster))


def check_same_bytes(cluster, model, *layout, tokens=8):
    job = [*JOB, "-m", model, "--max-tokens", tokens]
    assert cluster.run(*COMMAND, *job, *ON_RAY, *layout).stdout == lockstep(*job).stdout
    assert not workers(cluster)


def test_tp_across_two_nodes_gives_the_bytes_of_one_process(cluster, worded):
    check_same_bytes(cluster, worded, "--tp", 2)


def test_so_does_a_stage_on_each(cluster, default_model):
    check_same_bytes(cluster, default_model, "--pp", 2, tokens=2)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["", "--tp 2", "--tp 3", "--tp 2 --dp 2"])
def test_so_does_the_default_model(cluster, default_model, layout):
    check_same_bytes(cluster, default_model, *layout.split(), tokens=16)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp 5", r"1 CPU for each of 5 ranks.* room for 1 on 10\.0\.0\.1, 3 on 10\.0\.0\.2\n"),
        pytest.param(
            "--threads 2",
            r"2 CPU .* first on this process's node, 10\.0\.0\.1, .* room for 1 on 10\.0\.0\.2\n",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_cluster_that_is_too_small_is_an_error_at_once(cluster, worded, flags, cause):
    result = cluster.run(*COMMAND, *JOB, "-m", worded, *ON_RAY, *flags.split(), check=False)
    assert result.returncode == 2 and re.search(cause, result.stderr), result.stderr


LONG_DRIVERS = [
    "killed_worker",
    "busy_cluster",
    "callers_group",
    "gpus",
    "asynchronous",
    "after_ray_has_shut_down",
]


@pytest.mark.parametrize(
    "name",
    ["update_and_killed_actor", *(pytest.param(n, marks=pytest.mark.long) for n in LONG_DRIVERS)],
)
def test_driver(cluster, worded, name):
    print(cluster.python(DRIVERS, name, worded, env=node_pids(cluster)).stdout)
    wait_until(lambda: not workers(cluster))


@pytest.mark.long
@pytest.mark.parametrize("is_killed", [False, True])
def test_workers_end_with_a_python_driver(cluster, worded, is_killed):
    with started_driver(cluster, "left_open", worded) as driver:
        assert driver.stdout.readline() == "running\n" and len(workers(cluster)) == 1
        if is_killed:
            driver.kill()
        log = driver.communicate(timeout=120)[1]
        assert is_killed or (driver.returncode == 0 and "rank 1" not in log), log
    wait_until(lambda: not workers(cluster))


ASK = """
import sys, urllib.request
url, body = sys.argv[1:]
request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode())
"""


def test_a_server_answers_and_its_workers_end_with_it(cluster, worded):
    row = {"prompt": "Once upon a time", "seed": 3, "max_tokens": 8}
    alone = json.loads(lockstep("generate", "-m", worded, "-i", "-", input=json.dumps(row)).stdout)
    serve = cluster.command(*COMMAND, "serve", "-m", worded, "--tp", 2, *ON_RAY)
    with running(serve, cluster.env) as server:
        address = next(line for line in server.stderr if "listening on" in line).split()[-1]
        reply = json.loads(
            cluster.python("-c", ASK, f"{address}/v1/completions", json.dumps(row)).stdout
        )
        assert reply["choices"][0]["text"] == alone["outputs"][0]["text"]
        assert len(workers(cluster)) == 1
        server.kill()
        server.communicate(timeout=60)  # The launcher holds the pipes too, until it has gone.
    wait_until(lambda: not workers(cluster))


@pytest.mark.long
@pytest.mark.parametrize("fault", ["end", "cut"])
def test_a_dead_node_is_named(worded, fault):
    with ray_cluster(*NODES) as cluster, started_driver(cluster, "dead_node", worded) as driver:
        assert driver.stdout.readline() == "running\n"
        node = cluster.nodes[1]
        node.end() if fault == "end" else node.host.cut_link()
        # Less than the engine's own timeout, which a silent link would otherwise take.
        cause, log = driver.communicate(timeout=240)
        assert driver.returncode == 0, log
        print(cause)


def seeing(source, folder):
    """The start of a command for which `folder` has what `source` has."""
    mount = f'mount --bind "{source}" "{folder}" && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", mount, "sh", sys.executable, DRIVERS]


@pytest.mark.long
def test_a_node_that_lacks_the_folder_is_named(cluster, worded, tmp_path):
    cluster.run(*seeing(worded.parent, tmp_path), "folder_on_one_host", tmp_path / worded.name)


@pytest.mark.long
def test_each_node_takes_a_hub_model_from_its_own_cache(worded, tmp_path):
    for owner, commit in ("driver", "a" * 40), ("nodes", "b" * 40):
        for repo in (tmp_path / owner / f"models--org--{name}" for name in ("model", "words")):
            shutil.copytree(worded, repo / "snapshots" / ("a" * 40))
            (repo / "refs").mkdir()
            (repo / "refs/main").write_text(commit)  # The driver's commit counts.
    (tmp_path / "seen").mkdir()
    with ray_cluster(*NODES, env={"HF_HUB_CACHE": str(tmp_path / "nodes")}) as cluster:
        command = seeing(tmp_path / "driver", tmp_path / "seen")
        cluster.run(*command, "hub_name", "org/model", env={"HF_HUB_CACHE": str(tmp_path / "seen")})


@pytest.mark.long
def test_without_a_cluster_none_is_started(worded, tmp_path):
    # With no network, and no sight of other tests' clusters.
    alone = "unshare --user --map-root-user --net --pid --fork --mount-proc".split()
    env = os.environ | environment("ray") | {"RAY_ADDRESS": "", "RAY_TMPDIR": str(tmp_path)}
    command = [*alone, *COMMAND, *JOB, "-m", worded, *ON_RAY]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "no Ray cluster answers" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("flags", "python", "cause"),
    [
        ("", "", "Ray needs the Python package's command"),
        ("", sys.executable, r"No module named 'ray'; run `pip install"),
        ("--first-device 1", "", "first_device does not go with Ray"),
    ],
)
def test_what_cannot_run_on_ray_is_refused(worded, flags, python, cause):
    job = [*JOB, "-m", worded, *ON_RAY, *flags.split()]
    assert cause in lockstep(*job, env={"LOCKSTEP_PYTHON": python}, status=2).stderr


def test_python_names_the_missing_package(worded):
    with pytest.raises(InvalidArgument, match="No module named 'ray'"):
        LLM(worded, distributed_executor_backend="ray")
