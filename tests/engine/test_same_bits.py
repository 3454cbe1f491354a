"""Output files are equal, byte for byte, however the work is laid out."""

import itertools
import random

import pytest
from support.cli import generate
from support.kernel_sets import BEST_KERNEL_SET, KERNEL_SETS, SLOWER_KERNEL_SETS, using
from support.layouts import Layout, check_layouts, check_scoring, varied_rows
from support.paths import BUILD
from support.worded_model import save_worded_model

# It changes all that a kernel sees: the rows of a step, and each rank's and thread's share.
ALL_AT_ONCE = Layout(tp=3, threads=2, chunk=50, prefix_cache=False, cramped=True)
LAYOUTS = [
    Layout(threads=2, batch=1, prefix_cache=False),
    Layout(threads=3, chunk=7, eager=True),
    Layout(tp=2, cramped=True),
    ALL_AT_ONCE,
    Layout(tp=4, eager=True, platform="strict"),
    Layout(tp=5, chunk=33),
    Layout(dp=2, batch=1),
    Layout(tp=2, dp=2, chunk=20, cramped=True, platform="strict"),
    Layout(pp=2),
    Layout(pp=3, tp=2, chunk=20, cramped=True, platform="strict"),
]


def every_layout():
    """All sizes together, each with a seeded draw of the other options."""
    draw = random.Random(0)
    for tp, dp, threads in itertools.product(range(1, 6), (1, 2), (1, 2, 3)):
        switches = (draw.random() < 0.5 for _ in range(3))
        sizes = draw.choice((1, 64)), draw.choice((13, 4096))
        yield Layout(tp, dp, threads, *sizes, *switches, pp=draw.choice((1, 1, 2, 3)))


each_dtype = pytest.mark.parametrize(
    ("name", "dtype"), [("llama", "bfloat16"), ("qwen3", "float32")]
)


@each_dtype
def test_tiny_models(name, dtype, tiny, tmp_path):
    check_layouts(tiny(name), dtype, BEST_KERNEL_SET, LAYOUTS, tmp_path)


@each_dtype
@pytest.mark.parametrize("kernel_set", SLOWER_KERNEL_SETS)
def test_the_other_kernel_sets(name, dtype, kernel_set, tiny, tmp_path):
    check_layouts(tiny(name), dtype, kernel_set, [ALL_AT_ONCE], tmp_path)


def test_stop_strings_end_samples_that_have_a_step_in_flight(default_model, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    model = save_worded_model(tmp_path, default_model)
    row = {"prompt": "Hello", "n": 12, "seed": 1, "max_tokens": 40, "stop": ["ing", "s t"]}
    (plain,) = generate([row], "-m", model)
    assert generate([row], "-m", model, "--platform", "strict", "--tp", 2) == [plain]
    stopped = [output for output in plain["outputs"] if output["finish_reason"] == "stop"]
    assert len({len(output["token_ids"]) for output in stopped}) > 3


def test_the_default_model(default_model, tmp_path):
    layout = Layout(tp=2, chunk=100, cramped=True)
    check_layouts(default_model, "bfloat16", BEST_KERNEL_SET, [layout], tmp_path, varied_rows(12))


@pytest.mark.long
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize(
    ("name", "dtype", "half"), [("llama", "float32", 0), ("qwen2", "bfloat16", 1)]
)
def test_tiny_models_on_every_layout(name, dtype, half, kernel_set, tiny, tmp_path):
    check_layouts(tiny(name), dtype, kernel_set, list(every_layout())[half::2], tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_the_default_model_on_many_layouts(default_model, kernel_set, tmp_path):
    layouts = LAYOUTS if kernel_set == BEST_KERNEL_SET else [ALL_AT_ONCE]
    check_layouts(default_model, "bfloat16", kernel_set, layouts, tmp_path, varied_rows(12))


@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_scoring_returns_the_sampled_logprobs_exactly(dtype, kernel_set, tiny):
    check_scoring(tiny("qwen2"), "--dtype", dtype, env=using(kernel_set))


@pytest.mark.long
def test_scoring_is_exact_on_the_default_model(default_model):
    check_scoring(default_model)


def test_dummy_weights_are_the_same_on_every_layout(tiny_copy, tmp_path):
    tiny_copy("qwen2")
    (tmp_path / "model.safetensors").unlink()
    flags = ("-m", tmp_path, "--load-format", "dummy", "--seed", 1)
    assert generate(varied_rows(5), *flags, "--tp", 3) == generate(varied_rows(5), *flags)
