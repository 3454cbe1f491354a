"""A trainer in one process, on tiny models."""

import contextlib
import functools
import io
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import trl
from harness import FILTERED, GIVEN, engine_of, make_trainer, run_checks, train
from support.paths import ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep
from lockstep import InvalidArgument, NotServing
from lockstep.integrations.trl import align, enable

MODES = ("colocate", "server")
PROMPTS = [[5, 6, 7]] * 4


@functools.cache
def plain_run():
    return train(make_trainer("colocate", **FILTERED))


def check_both_modes_and_sleep_give_the_same_run():
    run = plain_run()
    assert len(set(run.digests)) == 3
    assert train(make_trainer("server", **FILTERED)) == run
    assert train(make_trainer("colocate", vllm_enable_sleep_mode=True, **FILTERED)) == run
    # Raw log-probabilities, a missing mask or an engine in bfloat16 would each exceed this.
    assert all(0 < gap < 1e-4 for gap in run.gaps), run.gaps


def check_the_seed_decides_the_samples():
    assert (
        train(make_trainer("colocate", seed=1, **FILTERED)).completions != plain_run().completions
    )


def check_an_aligned_trainer_has_no_gap():
    for mode in MODES:
        assert train(make_trainer(mode, align=True)).gaps == [0, 0]
        assert train(make_trainer(mode, align=True, top_p=0.9, **FILTERED)).gaps == [0, 0]


def check_lora_is_merged_or_when_aligned_served_apart():
    for is_aligned in (False, True):
        runs = [
            train(make_trainer(mode, lora=True, align=is_aligned, vllm_enable_sleep_mode=True))
            for mode in MODES
        ]
        assert runs[0] == runs[1] and len(set(runs[0].digests)) == 3
        assert (runs[0].gaps == runs[1].gaps == [0, 0]) == is_aligned


def check_rloo_trains():
    colocated, served = (train(make_trainer(mode, kind="RLOO")) for mode in MODES)
    assert colocated == served and len(set(served.digests)) == 3


def check_a_resumed_run_goes_on_as_the_unbroken_one():
    trainer = make_trainer("colocate", save_strategy="steps", save_steps=1)
    whole = train(trainer)
    checkpoint = Path(trainer.args.output_dir, "checkpoint-1")
    rest = train(make_trainer("colocate"), resume_from_checkpoint=checkpoint)
    assert (rest.completions, rest.digests) == (whole.completions[1:], whole.digests[1:])


def check_a_fixed_seed_does_not_make_a_groups_samples_equal():
    for mode in MODES:
        generation = make_trainer(mode, generation_kwargs={"seed": 3}).vllm_generation
        first, again = (generation.generate([*PROMPTS, [8], *PROMPTS], None, 1) for _ in range(2))
        assert first == again and len(set(map(tuple, first[1]))) == 9


def check_a_sync_that_breaks_off_never_serves():
    for mode in MODES:
        trainer = make_trainer(mode)
        generation, engine = trainer.vllm_generation, engine_of(trainer)
        generation.sync_weights()
        whole = engine.weights_digest()

        def breaks_off(model=trainer.model):
            yield from [(name, tensor + 1) for name, tensor in model.named_parameters()][:3]
            raise MemoryError("in the trainer")

        with mock.patch.object(generation, "_iter_named_params", breaks_off):
            for call in (
                generation.sync_weights,
                lambda g=generation: g.generate(PROMPTS, None, 4),
            ):
                with pytest.raises(MemoryError):
                    call()
        with contextlib.suppress(NotServing):  # It has the old weights, or none.
            assert engine.weights_digest() == whole
        generation.generate(PROMPTS, None, 4)
        assert engine.weights_digest() == whole


def check_a_colocated_engine_never_serves_a_tensor_that_was_not_sent():
    trainer = make_trainer("colocate")
    generation = trainer.vllm_generation
    generation._iter_named_params = lambda: list(trainer.model.named_parameters())[:-1]
    with pytest.raises(NotServing, match="model.norm.weight"):
        generation.generate(PROMPTS, None, 4)


def check_rollouts_from_anothers_weights_are_refused():
    trainer = make_trainer("server")
    trainer.vllm_generation.sync_weights()
    engine_of(trainer).update_weights_from_disk(GIVEN["model"])
    with pytest.raises(NotServing, match="another trainer"):
        trainer.vllm_generation.generate(PROMPTS, None, 4)


def check_the_engine_follows_a_model_that_the_trainer_has_changed():
    """DeepSeek-V3's router also has a bias that is a buffer, and no parameter."""
    tokenizer = AutoTokenizer.from_pretrained(GIVEN["model"])
    model = AutoModelForCausalLM.from_pretrained(GIVEN["experts"], dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    given = {"processing_class": tokenizer}
    trainer = make_trainer("colocate", model=model, arguments=given, max_steps=1, align=True)
    assert train(trainer).gaps == [0]


def check_trls_client_serves_a_rollout_func():
    client = make_trainer("server").vllm_generation.vllm_client
    ends_soon = {"logit_bias": {2: 100}, "min_tokens": 3}
    found = client.generate([[5, 6], "Hi"], n=2, temperature=0.5, generation_kwargs=ends_soon)
    assert found["prompt_ids"] == [[5, 6], [26843]]
    assert [(len(ids), ids[-1]) for ids in found["completion_ids"]] == [(4, 2)] * 4
    assert [scores[-1] for scores in found["logprobs"]] == [[0]] * 4  # They are processed.

    found = client.generate([[5, 6]], max_tokens=3)
    scored = client.get_sequence_logprobs([[5, 6, *found["completion_ids"][0]]], [2], 2)
    assert scored["actual_logprobs"] == found["logprobs"]
    chat = [[{"role": "user", "content": "Hi"}]]
    assert len(client.chat(chat, max_tokens=3, logprobs=None)["completion_ids"][0]) == 3
    with pytest.raises(InvalidArgument, match="processed_logprobs"):
        client.chat(chat, max_tokens=3)


def check_trls_default_host_reaches_the_server():
    port = int(GIVEN["servers"]["bfloat16"].rpartition(":")[2])
    trainer = make_trainer("server", vllm_server_base_url=None, vllm_server_port=port)
    with pytest.warns(UserWarning, match="in float32 and the engine in bfloat16"):
        trainer.vllm_generation.sync_weights()
    served = trainer.vllm_generation.vllm_client.server.weights_digest()
    assert served == lockstep.digest(trainer.model.state_dict())


def check_the_options_of_enable_reach_the_engine():
    enable(dtype="float32")
    trainer = make_trainer("colocate", align=True, max_steps=1, vllm_max_model_length=64)
    plan = trainer.vllm_generation.llm.plan()
    assert (plan["dtype"], plan["max_model_len"], train(trainer).gaps) == ("float32", 64, [0])
    with pytest.raises(InvalidArgument, match="the engine computes in float32"):
        align(trainer, dtype="bfloat16")
    with pytest.raises(InvalidArgument, match="dtype.*flags of `lockstep serve`"):
        make_trainer("server")


def check_what_cannot_be_honoured_is_refused():
    for mode, changes, cause in [
        ("colocate", {"vllm_model_impl": "transformers"}, "vllm_model_impl"),
        ("colocate", {"vllm_tensor_parallel_size": 2}, "must divide the 1 processes"),
        ("colocate", {"generation_kwargs": {"n": 2}}, "num_generations"),
        ("server", {"vllm_server_base_url": GIVEN["servers"]["uncontrolled"]}, "--enable-control"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            make_trainer(mode, **changes)
    enable(logprobs_mode="raw_logprobs")
    with pytest.raises(InvalidArgument, match="cannot set logprobs_mode"):
        make_trainer("colocate")
    with mock.patch.object(trl, "__version__", "1.21.0"):  # noqa: SIM117
        with pytest.raises(InvalidArgument, match=r"TRL 1\.21\.0 is not supported"):
            enable()


def check_the_example_trains():
    command = ["", "--model", GIVEN["model"], "--output-dir", GIVEN["folder"], "--steps", "1"]
    for more in (["--chat", "--top-k", "9"], ["--server", GIVEN["servers"]["bfloat16"]]):
        with (
            mock.patch("sys.argv", command + more),
            contextlib.redirect_stdout(io.StringIO()) as log,
        ):
            runpy.run_path(ROOT / "examples/grpo_trl.py", run_name="__main__")
        assert "'sampling/sampling_logp_difference/max': '0'" in log.getvalue(), log.getvalue()


def check_vllm_was_never_imported():
    assert "vllm" not in sys.modules


if __name__ == "__main__":
    run_checks(globals())
