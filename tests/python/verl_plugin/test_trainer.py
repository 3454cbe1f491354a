"""verl's whole trainer, started as its users start it."""

import json
from collections import defaultdict

import pyarrow
import pyarrow.parquet
import pytest
from support.verl_jobs import WORDS, overrides, save_model

pytestmark = pytest.mark.long

GROUP, PROMPTS = 8, 4
REWARD = """
def compute_score(solution_str, **others):
    return sum(map(str.isdigit, solution_str)) / 12
"""


def write_task(folder):
    """The reward is the share of digits."""
    row = {"data_source": "digits", "reward_model": {"style": "rule", "ground_truth": ""}}
    rows = [
        row | {"prompt": [{"role": "user", "content": f"Count to {i}"}], "extra_info": {"index": i}}
        for i in range(64)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "reward.py").write_text(REWARD)
    return [
        f"data.train_files={folder}/rows.parquet",
        f"data.val_files={folder}/rows.parquet",
        f"reward.custom_reward_function.path={folder}/reward.py",
        f"trainer.rollout_data_dir={folder}/rollouts",
    ]


def train(verl_cluster, folder, settings, steps, gpus=1):
    """Returns the metrics of each step, and the first step's samples by their prompt."""
    folder.mkdir(exist_ok=True)
    arguments = f"""
        algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n={GROUP}
        data.train_batch_size={PROMPTS} actor_rollout_ref.actor.ppo_mini_batch_size={PROMPTS}
        actor_rollout_ref.actor.optim.lr=1e-2 data.shuffle=False data.dataloader_num_workers=0
        reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
        trainer.total_training_steps={steps} trainer.val_before_train=False trainer.logger=[file]
    """.split()
    log = folder / "metrics.jsonl"
    with verl_cluster(gpus, env={"VERL_FILE_LOGGER_PATH": str(log)}) as cluster:
        program = ["-m", "verl.trainer.main_ppo", *arguments, *write_task(folder), *settings]
        cluster.python(*program, cwd=folder, timeout=1500)
    groups = defaultdict(list)
    for row in map(json.loads, (folder / "rollouts/1.jsonl").read_text().splitlines()):
        groups[row["input"]].append(row["output"])
    metrics = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    assert len(metrics) == steps
    for name in ("critic/score/mean", "training/rollout_probs_diff_max"):
        print(name, [float(f"{step[name]:.3g}") for step in metrics])
    return metrics, {prompt: sorted(samples) for prompt, samples in groups.items()}


def assert_learns(metrics):
    rewards = [step["critic/score/mean"] for step in metrics]
    assert rewards[-1] > 2 * rewards[0]


@pytest.fixture
def model(tmp_path):
    """Its vocabulary has no padding, over which only the trainer would spread probability."""
    save_model("llama-biases", tmp_path / "model", vocab_size=len(WORDS))
    return tmp_path / "model"


def test_grpo_learns_and_its_groups_differ_and_repeat_on_another_layout(
    verl_cluster, model, tmp_path
):
    # With full_determinism, this trainer gives all requests the same id.
    settings = overrides(model, full_determinism=True)
    metrics, groups = train(verl_cluster, tmp_path / "one", settings, steps=10)
    assert_learns(metrics)
    assert [len(set(samples)) for samples in groups.values()] == [GROUP] * PROMPTS

    settings = overrides(model, gpus=2, tensor_model_parallel_size=2, full_determinism=True)
    more_metrics, same_groups = train(verl_cluster, tmp_path / "two", settings, steps=2, gpus=2)
    assert same_groups == groups
    # verl's own measure of the gap, which weights that were one step old would fail.
    assert max(step["training/rollout_probs_diff_max"] for step in metrics + more_metrics) < 1e-4


def test_the_asynchronous_trainer_learns(verl_cluster, model, tmp_path):
    settings = [*overrides(model), "trainer.v1.trainer_mode=colocate_async"]
    assert_learns(train(verl_cluster, tmp_path, settings, steps=10)[0])
