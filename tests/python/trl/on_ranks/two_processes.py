"""A trainer in two processes, on a tiny model."""

import pytest
from accelerate.utils import gather_object
from harness import FILTERED, GIVEN, make_trainer, run_checks, train

from lockstep import InvalidArgument
from lockstep.integrations.trl import enable

# Each group of four has two samples in each process.
SPLIT = {"per_device_train_batch_size": 2, "align": True, **FILTERED}


def check_every_layout_gives_the_same_run():
    for lora in (False, True):
        run = train(make_trainer("colocate", lora=lora, **SPLIT))
        assert run.gaps == [0, 0] and len(set(run.digests)) == 3
        assert len({tuple(ids) for ids in gather_object(run.completions[0])}) == 4
        shared = {"vllm_tensor_parallel_size": 2, "vllm_enable_sleep_mode": True}
        assert train(make_trainer("colocate", lora=lora, **shared, **SPLIT)) == run
        assert train(make_trainer("server", lora=lora, **SPLIT)) == run


def check_so_do_two_stages():
    settings = SPLIT | {"model": GIVEN["deeper"]}
    run = train(make_trainer("colocate", **settings))
    enable(pipeline_parallel_size=2)
    trainer = make_trainer("colocate", **settings)
    assert [rank["first_layer"] for rank in trainer.vllm_generation.llm.plan()["ranks"]] == [0, 1]
    assert train(trainer) == run


def check_a_process_may_have_no_prompts_as_in_a_tool_loop():
    for mode, changes in [("server", {}), ("colocate", {"vllm_tensor_parallel_size": 2})]:
        trainer = make_trainer(mode, **changes)
        prompts = [[5, 6]] * 3 * trainer.accelerator.process_index
        assert len(trainer.vllm_generation.generate(prompts, None, 1)[1]) == len(prompts)


def check_every_process_gets_the_first_ones_error():
    with pytest.raises(InvalidArgument, match="--enable-control"):
        make_trainer("server", vllm_server_base_url=GIVEN["servers"]["uncontrolled"])


if __name__ == "__main__":
    run_checks(globals())
