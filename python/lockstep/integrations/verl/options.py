"""Maps verl's configs to the engine's options. What changes results is honoured or refused."""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from verl.plugin.platform import get_platform

from lockstep import InvalidArgument, _core
from lockstep._convert.options import choose, platform_for, set_once

# By key, the one value that we take, and why.
_ONLY = {
    "over_sample_rate": (0, "only SGLang ends a batch early"),
    "do_sample": (True, "for greedy rollouts, set temperature to 0"),
    "repetition_penalty": (1, "verl's agent loops override it with 1; pass it from your own loop"),
    "quantization_config_file": (None, "the model's own quantization_config has the settings"),
}

_IS_DUMMY = {"auto": False, "hf": False, "safetensors": False, "dummy": True}
_USES_PRIORITY = {"fcfs": False, "priority": True}

# verl lays out its workers by its own keys for these, or the plugin relies on their values.
_NOT_IN_ENGINE_KWARGS = {
    "model",
    "load_format",
    "seed",
    "seed_stream",
    "tensor_parallel_size",
    "tp",
    "data_parallel_size",
    "dp",
    "pipeline_parallel_size",
    "pp",
    "first_device",
    "distributed_executor_backend",
}

# These keys of override_config choose among the trainer's kernels.
_TRAINERS_OWN = ("attn_implementation", "_attn_implementation", "experts_implementation")


def _plain(section: Mapping[str, Any] | None) -> dict[str, Any]:
    """Hydra leaves its own containers inside verl's dataclasses."""
    plain: Any = OmegaConf.to_container(OmegaConf.create(dict(section or {})), resolve=True)
    return {key: value for key, value in plain.items() if value is not None}


def engine_kwargs(config: Any) -> dict[str, Any]:
    """`rollout.engine_kwargs.lockstep`, which takes the options of LLM, and `http`."""
    sections = _plain(config.engine_kwargs)
    others = [name for name, section in sections.items() if _plain(section)]
    if others and "lockstep" not in sections:
        raise InvalidArgument(
            f"rollout.engine_kwargs.{others[0]} is for another engine; put what you need of it in "
            "rollout.engine_kwargs.lockstep, which may be {}"
        )
    given = _plain(sections.get("lockstep"))
    for name in _NOT_IN_ENGINE_KWARGS & given.keys():
        raise InvalidArgument(f"rollout.engine_kwargs.lockstep.{name} comes from verl's own keys")
    if "device" in given:
        set_once(given, "platform", platform_for(given.pop("device")), "device")
    return given


def check_rollout(config: Any) -> None:
    """Refuses what can be refused without a model."""
    for key, (value, advice) in _ONLY.items():
        if config[key] != value:
            raise InvalidArgument(f"rollout.{key}={config[key]!r} is not supported; {advice}")
    if config.qat and config.qat.get("enable"):
        raise InvalidArgument("rollout.qat.enable is not supported: its weights are packed as FP4")
    is_dummy(config)
    uses_priority(config)
    engine_kwargs(config)


def is_dummy(config: Any) -> bool:
    return choose("rollout.load_format", config.load_format, _IS_DUMMY)


def uses_priority(config: Any) -> bool:
    return choose("rollout.scheduling_policy", config.scheduling_policy or "fcfs", _USES_PRIORITY)


def asks_for_http(config: Any) -> bool:
    return bool(config.prometheus.enable or engine_kwargs(config).get("http"))


def trains_adapter(model_config: Any) -> bool:
    """Whether the trainer sends a LoRA adapter, and not the merged weights."""
    lora = model_config.get("lora") or {}
    has_lora = model_config.get("lora_rank") or lora.get("rank")
    return bool(has_lora or model_config.get("lora_adapter_path")) and not lora.get("merge")


def _platform() -> object:
    """Ours for the device that verl has found. ROCm calls its devices cuda too."""
    found = get_platform()
    if found.device_name == "cuda" and found.vendor_name != "nvidia":
        return "torch:cuda"
    return platform_for(found.device_name)


def _model_options(model_config: Any) -> dict[str, Any]:
    if model_config.hf_config_path != model_config.path:
        raise InvalidArgument("model.hf_config_path is not supported; use model.override_config")
    overrides = _plain(model_config.override_config)
    overrides = overrides.get("model_config", overrides)  # Megatron's form.
    overrides = {key: value for key, value in overrides.items() if key not in _TRAINERS_OWN}
    has_own_tokenizer = model_config.tokenizer_path != model_config.path
    return {
        "model": model_config.local_path,
        "tokenizer": model_config.local_tokenizer_path if has_own_tokenizer else None,
        "hf_overrides": overrides or None,
        "chat_template": model_config.custom_chat_template,
    }


def _speculation(mtp: Any) -> dict[str, Any] | None:
    if not (mtp and mtp.enable and mtp.enable_rollout):
        return None
    return {"method": mtp.method, "num_speculative_tokens": mtp.num_speculative_tokens}


def _resources(config: Any, platform: object, is_standalone: bool, neighbours: int) -> Any:
    if platform == "cpu":  # It takes memory only as it needs it.
        return {"threads": max(1, _core.allowed_cpus() // neighbours)}
    share = config.standalone_gpu_memory_utilization if is_standalone else None
    return {"gpu_memory_utilization": share or config.gpu_memory_utilization}


def engine_options(
    config: Any, model_config: Any, *, is_standalone: bool, ranks_on_host: int
) -> dict[str, Any]:
    """The keywords of AsyncLLM for one replica."""
    given = engine_kwargs(config)
    given.pop("http", None)
    platform = given.get("platform") or _platform()
    return {
        **_model_options(model_config),
        **_resources(config, platform, is_standalone, ranks_on_host),
        "platform": platform,
        "dtype": config.dtype,
        "quantization": config.quantization,
        "seed": config.seed,
        "logprobs_mode": config.logprobs_mode,
        "tensor_parallel_size": config.tensor_model_parallel_size,
        "data_parallel_size": config.data_parallel_size,
        "pipeline_parallel_size": config.pipeline_model_parallel_size,
        "max_model_len": config.max_model_len,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": config.max_num_batched_tokens,
        "enable_prefix_caching": config.enable_prefix_caching,
        "enforce_eager": config.enforce_eager,
        "enable_return_routed_experts": config.enable_rollout_routing_replay,
        "speculative_config": _speculation(config.mtp),
        **given,
    }
