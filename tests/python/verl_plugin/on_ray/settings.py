"""verl's configs, as Hydra makes them. These checks need no cluster."""

import dataclasses
import re

import pytest
from job import DENSE, compose
from support.paths import ROOT
from support.verl_jobs import overrides
from verl.plugin.platform import platform_manager
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import RolloutConfig
from verl.workers.rollout.replica import get_rollout_replica_class

import lockstep


def options_for(*settings, is_standalone=False, **rollout):
    from lockstep.integrations.verl.options import engine_options

    config = compose(*overrides(DENSE, **rollout), *settings).actor_rollout_ref
    replica = get_rollout_replica_class("lockstep")(0, config.rollout, config.model)
    model = omega_conf_to_dataclass(config.model)
    return engine_options(replica.config, model, is_standalone=is_standalone, ranks_on_host=1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("over_sample_rate", 0.1),
        ("do_sample", False),
        ("repetition_penalty", 1.1),
        ("load_format", "bitsandbytes"),
        ("scheduling_policy", "random"),
        ("engine_kwargs.vllm", "{cpu_offload_gb:2}"),
        ("engine_kwargs.lockstep.tp", 2),
        ("engine_kwargs.lockstep.pp", 2),
    ],
)
def test_keys_are_refused_by_name(key, value):
    with pytest.raises(lockstep.InvalidArgument, match=f"rollout.{key}"):
        options_for(**{key: value})


def test_a_replica_may_be_a_pipeline():
    assert options_for(pipeline_model_parallel_size=2)["pipeline_parallel_size"] == 2


def test_the_manual_accounts_for_every_key_of_verls():
    page = (ROOT / "docs/reference/verl.md").read_text()
    keys = {field.name for field in dataclasses.fields(RolloutConfig)} - {"_target_"}
    assert keys - set(re.findall(r"`(\w+)", page)) == set()


def test_the_models_overrides_and_the_engines_own_options_arrive():
    changed = "+actor_rollout_ref.model.override_config.rms_norm_eps=0.5"
    sections = {"engine_kwargs.lockstep.kv_cache_tokens": 128, "engine_kwargs.vllm.swap_space": 1}
    options = options_for(changed, max_model_len=96, **sections)
    assert options["hf_overrides"] == {"rms_norm_eps": 0.5}
    with lockstep.LLM(**options) as llm:
        assert (llm.plan()["max_model_len"], llm.plan()["kv_cache_tokens"]) == (96, 128)


@pytest.mark.parametrize(("verls", "ours"), [("nvidia", "cuda"), ("amd", "torch:cuda")])
def test_the_platform_and_its_memory_follow_verls(monkeypatch, verls, ours):
    found = platform_manager.PlatformRegistry.get(verls)()
    monkeypatch.setattr(platform_manager, "_current_platform", found)
    for is_standalone, share in ((False, 0.5), (True, 0.8)):
        options = options_for(is_standalone=is_standalone, standalone_gpu_memory_utilization=0.8)
        assert (options["platform"], options["gpu_memory_utilization"]) == (ours, share)
