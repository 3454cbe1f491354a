"""Environments in which the platform cuda is a mock, or in which there is no such plugin."""

import shutil

from support.paths import BUILD

MOCK_WITHOUT_A_DEVICE = {"LOCKSTEP_PLUGIN_PATH": str(BUILD / "tests/mock-cuda")}
MOCK_GPU = MOCK_WITHOUT_A_DEVICE | {"LOCKSTEP_MOCK_GPU_BYTES": str(4 << 30)}


def without_plugins(folder):
    """The library looks for them beside itself, so a copy of it finds none."""
    (folder / "lib").mkdir(exist_ok=True)
    shutil.copy(BUILD / "lib/liblockstep.so.0", folder / "lib")
    return {"LD_LIBRARY_PATH": str(folder / "lib"), "LOCKSTEP_PLUGIN_PATH": ""}
