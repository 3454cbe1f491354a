"""Turns keyword arguments into the binding's options. Each is honoured or refused."""

import datetime
import difflib
import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from lockstep import _core
from lockstep._convert.adapters import named_paths

T = TypeVar("T")

Quantization = str | Mapping[str, Any] | None
"""The option of that name, or the quantization_config of a checkpoint."""


def choose(what: str, value: object, choices: Mapping[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise _core.InvalidArgument(f"{what} is {value!r}; it must be one of {', '.join(choices)}")
    return choices[value]


def field_names(options: object) -> list[str]:
    return [name for name, field in vars(type(options)).items() if isinstance(field, property)]


def assign(options: object, name: str, value: object) -> None:
    """Sets a field of the binding's EngineOptions, with errors that name it."""
    known = field_names(options)
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"these are known: {', '.join(known)}"
        raise _core.InvalidArgument(f"the option {name} is not supported; {hint}")
    try:
        setattr(options, name, value)
    except TypeError:
        raise _core.InvalidArgument(f"{name} cannot be {value!r}") from None


def split_quantization(given: Quantization) -> tuple[str, dict[str, Any] | None]:
    """The option and the config. It also takes one of transformers' quantisation configs."""
    config = given.to_dict() if given is not None and hasattr(given, "to_dict") else given
    if isinstance(config, Mapping):
        return "none", dict(config)
    return str(given or "none"), None


def dtype_name(dtype: object) -> str:
    """Takes torch.bfloat16 and vLLM's "float" too."""
    name = str(dtype).removeprefix("torch.")
    return "float32" if name == "float" else name


def _is_eager(compilation_config: object) -> bool:
    level = compilation_config
    if isinstance(level, Mapping) and list(level) in (["level"], ["mode"]):
        (level,) = level.values()
    if level not in (0, 1):
        raise _core.InvalidArgument(
            f"compilation_config is {compilation_config!r}; it must be 0 (eager) or 1 (graph)"
        )
    return level == 0


def set_once(given: dict[str, Any], name: str, value: object, source: str) -> None:
    if given.setdefault(name, value) != value:
        raise _core.InvalidArgument(f"{source} contradicts {name}={given[name]!r}")


def platform_for(device: object) -> object:
    """The platform that runs on a device of this name, as vLLM and SGLang call it."""
    return "torch:npu" if device == "npu" else device


def _strings(value: object) -> list[object]:
    """Takes one name or path, or several. vLLM's default is an empty string."""
    several = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in several if one != ""]


def _overrides_json(overrides: object) -> str:
    try:
        return overrides if isinstance(overrides, str) else json.dumps(overrides, default=dict)
    except (TypeError, ValueError):
        raise _core.InvalidArgument(
            f"hf_overrides is {overrides!r:.80}; it must be a dict of config.json's keys and values"
        ) from None


def _with_our_names(keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in keywords.items() if value is not None}
    if "device" in given:
        set_once(given, "platform", platform_for(given.pop("device")), "device")
    for alias, name in _core.option_aliases().items():
        if alias in given:
            set_once(given, name, given.pop(alias), alias)
    for section, names in _core.vllm_sections().items():
        entries = given.pop(section, {})
        if not isinstance(entries, Mapping):
            raise _core.InvalidArgument(f"{section} is {entries!r}; it must be a dict")
        for key, value in entries.items():
            set_once(given, choose(f"a key of {section}", key, names), value, section)
    if "compilation_config" in given:
        eager = _is_eager(given.pop("compilation_config"))
        # enforce_eager=False enforces nothing, so it leaves the choice to the config.
        if given.get("enforce_eager") is False:
            del given["enforce_eager"]
        set_once(given, "enforce_eager", eager, "compilation_config")
    if given.get("return_sampling_mask"):  # The server's route for TRL adds masks by itself.
        raise _core.InvalidArgument(
            "return_sampling_mask is not an option; set it in SamplingParams"
        )
    return {name: one for name, one in given.items() if not _core.takes_vllm_option(name, one)}


def engine_options(**keywords: Any) -> _core.EngineOptions:
    """From the long flags with underscores, and vLLM's names. None stands for the default."""
    given = _with_our_names(keywords)
    options = _core.EngineOptions()
    for name, value in given.items():
        if name == "dtype":
            value = dtype_name(value)
        elif name == "hf_overrides":
            value = _overrides_json(value)
        elif name == "lora_modules":
            value = named_paths(value)
        elif isinstance(getattr(options, name, None), list):
            value = _strings(value)
        elif isinstance(value, datetime.date):
            value = value.strftime("%Y-%m-%dT%H:%M:%S")
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        assign(options, name, value)
    return options
