import os
import signal
import sys
from pathlib import Path

import pytest
from support.paths import DEFAULT_MODEL, LONG, PACKAGES

# The tests, and the programs that they start, import the package from the build folder.
sys.path.insert(0, str(PACKAGES))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGES), os.getenv("PYTHONPATH")]))

# A shell's background job ignores SIGINT, and so would the programs on which tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Leaves out the full-size tests, unless LOCKSTEP_TEST_LONG=1 or -m asks for them."""
    if LONG or config.option.markexpr:
        return
    long = [item for item in items if item.get_closest_marker("long")]
    config.hook.pytest_deselected(items=long)
    items[:] = [item for item in items if item not in long]


@pytest.fixture(scope="session")
def default_model():
    """The default model's folder in the hub cache."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """A tiny SmolVLM's folder."""
    from support.tiny_vlm import save_vlm

    folder = tmp_path_factory.mktemp("vlm")
    save_vlm(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Takes a name of tiny_models.CONFIGS, and returns the model's folder."""
    from support import tiny_models

    root = tmp_path_factory.mktemp("tiny")

    def folder(name):
        if not (root / name).exists():
            tiny_models.save_model(name, root / name)
        return root / name

    return folder
