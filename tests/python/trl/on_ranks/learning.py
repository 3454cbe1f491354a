"""The default model learns the examples' task within 10 steps."""

import json

from grpo_trl import names_last_word
from harness import GIVEN, RANK, make_trainer, run_checks, train

RECIPE = {
    "max_steps": 10,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 32,
    "num_generations": 8,
    "max_completion_length": 2,
    "arguments": {"reward_funcs": names_last_word},
}


def check_the_reward_rises():
    settings = RECIPE | GIVEN["settings"]
    run = train(make_trainer(GIVEN["mode"], **settings))
    rewards = run.column("reward")
    if RANK == 0:
        print(json.dumps({"rewards": rewards, "gaps": run.gaps, "digest": run.digests[-1]}))
    assert len(run.digests) == 11 and len(set(run.digests)) > 5
    assert sum(rewards[-3:]) / 3 > sum(rewards[:2]) / 2 + 0.15, rewards
    assert len(run.gaps) == 10 and max(run.gaps) <= (0 if settings.get("align") else 0.01)


if __name__ == "__main__":
    run_checks(globals())
