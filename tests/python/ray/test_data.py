"""The Ray Data stage gives the rows of `lockstep generate`."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt
from support.cli import lockstep
from support.environments import environment
from support.pages import install_command, make_checkout
from support.paths import ROOT
from support.ray_cluster import ray_cluster

STAGES = Path(__file__).with_name("stages.py")
FLAGS = "--seed 7 -n 2 --max-tokens 6 --logprobs 1".split()  # As in stages.py.
ROWS = 24
BAD = {5: {"prompt_token_ids": [1, 10**7]}, 11: {"prompt": "a", "temperature": -1.5}, 12: {}}


def make_row(index, draw):
    words = " ".join(draw.choices(["one", "two", "três", "四", '"'], k=draw.randint(1, 9)))
    prompts = [
        {"prompt": "The same for many"},
        {"prompt": words, "stop": ["e"], "max_tokens": draw.randint(0, 9)},
        {"prompt_token_ids": [draw.randrange(999) for _ in range(3)], "temperature": 0.5},
        {"messages": [{"role": "user", "content": words}], "seed": draw.randrange(2**40)},
    ]
    data = {"answer": draw.choice([None, index]), "tags": draw.choice([None, [words]])}
    return {"id": index} | BAD.get(index, draw.choice(prompts)) | data


def write_rows(model, folder):
    """Leaves the data set in folder/rows, and returns the results of one process."""
    draw = random.Random(3)
    rows = [make_row(index, draw) for index in range(ROWS)]
    table = pa.Table.from_struct_array(pa.array(rows))
    (folder / "rows").mkdir()
    for start in range(0, ROWS, 4):
        pq.write_table(table.slice(start, 4), folder / f"rows/{start:02}.parquet")
    pq.write_table(table, folder / "whole.parquet")
    files = ["-i", folder / "whole.parquet", "-o", folder / "alone.parquet"]
    lockstep(
        "generate", "-m", model, *FLAGS, *files, status=1, env={"LOCKSTEP_PYTHON": sys.executable}
    )
    wanted = pq.read_table(folder / "alone.parquet").drop("index").to_pylist()
    assert {row["id"] for row in wanted if row["error"]} == set(BAD)
    return [row | {"error": row["error"] and row["error"].split(": ", 1)[1]} for row in wanted]


def read_results(*files):
    table = pa.concat_tables(map(pq.read_table, files))  # It refuses files whose types differ.
    rows = table.sort_by("id").to_pylist()
    is_text = table.schema.field("extra").type == pa.string()
    return [row | {"extra": json.loads(row["extra"])} for row in rows] if is_text else rows


def check_killed_actor(model, folder, batch_format, *nodes):
    wanted = write_rows(model, folder)
    with ray_cluster(*nodes) as cluster:
        cluster.python(STAGES, "killed_actor", model, folder, batch_format, len(nodes))
    assert read_results(*(folder / "results").iterdir()) == wanted


# Ray Data's own tasks need a CPU beside the replicas'.
TWO_NODES = [{"num_cpus": 3}, {"num_cpus": 2}]


def test_rows_are_equal_after_an_actor_is_killed(worded, tmp_path):
    check_killed_actor(worded, tmp_path, "numpy", *TWO_NODES)


@pytest.mark.long
def test_so_are_those_of_the_default_model(default_model, tmp_path):
    check_killed_actor(default_model, tmp_path, "pyarrow", *TWO_NODES)


def test_neither_batches_nor_a_dead_worker_change_a_row(worded, tmp_path):
    wanted = write_rows(worded, tmp_path)
    command = [sys.executable, STAGES, "one_by_one", worded, tmp_path]
    subprocess.run(command, env=os.environ | environment("ray"), check=True, timeout=600)
    for batch_format in ("pyarrow", "numpy"):
        assert read_results(tmp_path / f"{batch_format}.parquet") == wanted


@pytest.mark.long
def test_a_replica_with_other_weights_is_refused(worded, tmp_path):
    write_rows(worded, tmp_path)
    with ray_cluster({"num_cpus": 3}) as cluster:
        cluster.python(STAGES, "changed_model", worded, tmp_path)


@pytest.mark.long
def test_the_guide(default_model, tmp_path):
    """Its blocks need a cluster, so the tests of the manual leave them to this one."""
    make_checkout(tmp_path / "checkout")
    place = {"cwd": tmp_path / "checkout", "env": {"PATH": install_command(tmp_path / "bin")}}
    tokens = MarkdownIt().parse((ROOT / "docs/guides/ray.md").read_text())
    blocks = [one for one in tokens if one.type == "fence" and "ray start" not in one.content]
    assert len(blocks) == 3
    with ray_cluster({"num_cpus": 3}, {"num_cpus": 2}) as cluster:
        for block in blocks:
            program = ["bash", "-e"] if block.info == "bash" else [sys.executable]
            cluster.run(*program, "-c", block.content, **place)
    assert pq.read_table(tmp_path / "checkout/answers")["error"].to_pylist() == [None] * 8
