"""bench engine on a mock GPU, whose limits are 1 TB/s and 100 TFLOP/s."""

import json
from pathlib import Path

import pytest
from support.cli import lockstep
from support.mock_cuda import MOCK_GPU
from support.paths import BUILD, ROOT

HIDDEN, MLP, VOCABULARY = 32, 48, 500
# One layer with two query heads and one KV head of 16, three norms of rows and two of heads.
BODY = HIDDEN * (32 + 16 + 16 + 32 + 3 * MLP) + 3 * HIDDEN + 2 * 16
HEAD = VOCABULARY * HIDDEN


def bench(*flags, tied=False, env=MOCK_GPU):
    config = json.loads((ROOT / "bench/shapes/qwen3-8b/config.json").read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": MLP, "vocab_size": VOCABULARY}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"head_dim": 16, "tie_word_embeddings": tied}
    Path("config.json").write_text(json.dumps(config))
    common = ["-m", ".", "--load-format", "dummy", "--repeats", 1, "--platform", "auto"]
    return lockstep("bench", "engine", *common, *flags, env=env).stdout


def test_it_runs_the_gpus_workloads_beside_their_rooflines():
    report = json.loads(bench("--json"))
    results = report["workloads"]
    assert report["platform"] == "cuda"
    assert set(results) == {"rollout", "group", "decode1", "decode64", "decode256", "prefill8192"}
    assert report["roofline"] == {"bytes_per_second": 1e12, "flops": 1e14}
    # A long prompt is bound by its products: those of the weights, and two of attention.
    flops = 2 * (8192 * BODY + HEAD) + 2 * 2 * 32 * 8192**2 / 2
    assert results["prefill8192"]["roofline_tokens_per_second"] == pytest.approx(8192e14 / flops)


@pytest.mark.parametrize("tied", [False, True])
def test_one_stream_reads_the_head_but_not_the_embedding(tied):
    result = json.loads(bench("--json", "--workloads", "decode1", tied=tied))["workloads"][
        "decode1"
    ]
    weights = 2 * (BODY + HEAD)
    assert result["bandwidth_share"] == pytest.approx(result["tokens_per_second"] * weights / 1e12)
    mean_kv = (128 + 64.5) * 2 * 16 * 2
    assert result["roofline_tokens_per_second"] == pytest.approx(1e12 / (weights + mean_kv))


def test_the_text_has_no_tables_of_ops_that_were_not_timed():
    text = bench("--workloads", "decode1")
    assert "of the bandwidth" in text and "1000.0 GB/s" in text and "on rank 0" not in text


def test_a_platform_that_cannot_measure_its_limits_gets_no_roofline():
    env = {"LOCKSTEP_PLUGIN_PATH": str(BUILD / "tests/platforms")}
    report = json.loads(bench("--json", "--workloads", "prefill", "--platform", "strict", env=env))
    assert "roofline" not in report


@pytest.mark.parametrize(("name", "count"), [("qwen3-0.6b", 596049920), ("qwen3-8b", 8190735360)])
def test_the_shapes_have_the_published_numbers_of_parameters(name, count):
    env = MOCK_GPU | {"LOCKSTEP_MOCK_GPU_BYTES": str(80 << 30)}
    flags = ["--json", "-m", ROOT / "bench/shapes" / name, "--platform", "cuda"]
    assert json.loads(lockstep("info", *flags, env=env).stdout)["plan"]["parameters"] == count
