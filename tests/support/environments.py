"""The frameworks' own environments, which tests/environments/ lists."""

import functools
import os
import subprocess
from pathlib import Path

from support.paths import PACKAGES, ROOT


@functools.cache
def _folders(names):
    command = [ROOT / "scripts/environment", *names]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def folder_of(name):
    return Path(_folders((name,)))


def environment(name, *others):
    """The variables with which a subprocess imports these environments, lockstep and `support`."""
    folders = [_folders((name, *others)), str(PACKAGES), str(ROOT / "tests")]
    return {"PYTHONPATH": os.pathsep.join(folders)}
