"""Finds the plugins that Python packages have installed."""

import os
import warnings
from importlib.metadata import entry_points
from importlib.util import find_spec

GROUP = "lockstep.plugins"
VARIABLE = "LOCKSTEP_PLUGIN_PATH"


def _folders_of(package: str) -> list[str]:
    """Finds the package's folders without importing it."""
    try:
        spec = find_spec(package)
    except ImportError:
        spec = None
    if spec is None or not spec.submodule_search_locations:
        warnings.warn(f"{package}, an entry point of {GROUP}, is no package", stacklevel=1)
        return []
    return list(spec.submodule_search_locations)


def add_installed_plugins() -> None:
    """Each entry point names a package whose folder holds plugins.

    Those folders go into the environment, which workers and the `lockstep` program inherit.
    """
    known = [folder for folder in os.getenv(VARIABLE, "").split(":") if folder]
    found = [folder for entry in entry_points(group=GROUP) for folder in _folders_of(entry.module)]
    if found:
        os.environ[VARIABLE] = ":".join(dict.fromkeys([*known, *found]))
