"""Checks and converts the names, paths and configs of LoRA adapters."""

import json
import os
from collections.abc import Mapping
from typing import Any

from lockstep import _core

AdapterConfig = Any
"""PEFT's LoraConfig, a dict of its fields, or the text of adapter_config.json."""


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise _core.InvalidArgument(f"an adapter's name cannot be {name!r:.80}")
    return name


def checked_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise _core.InvalidArgument(f"an adapter's path cannot be {path!r:.80}")
    return os.fsdecode(path)


def named_paths(given: Any) -> dict[str, str]:
    """Takes a dict of paths by name, or a list.

    An item is "NAME=PATH", a dict with a name and a path, or a path that is its own name.
    """
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [
            _named_path(item) for item in (given if isinstance(given, list | tuple) else [given])
        ]
    paths = {checked_name(name): checked_path(path) for name, path in pairs}
    if len(paths) < len(pairs):
        raise _core.InvalidArgument(f"two adapters have one name, in {given!r:.200}")
    return paths


def _named_path(item: object) -> tuple[object, object]:
    if isinstance(item, Mapping):
        return item.get("lora_name", item.get("name")), item.get("lora_path", item.get("path"))
    path = checked_path(item)
    if isinstance(item, str) and "=" in item:
        name, _, path = item.partition("=")
        return name, path
    return path, path


def config_json(config: AdapterConfig) -> str:
    if isinstance(config, str):
        return config
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise _core.InvalidArgument(
            f"the config must be a LoraConfig or a dict, not {config!r:.80}"
        )
    try:
        # PEFT keeps names in sets, whose order differs from process to process. The order of
        # its patterns must stay, since the first that matches counts.
        return json.dumps(dict(sorted(fields.items())), default=sorted)
    except (TypeError, ValueError) as error:
        raise _core.InvalidArgument(f"the adapter's config must be JSON: {error}") from None
