import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from support.paths import DEFAULT_MODEL, LONG, PACKAGES, WORKER

# The tests, and the programs that they start, import the package from the build folder.
sys.path.insert(0, str(PACKAGES))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGES), os.getenv("PYTHONPATH")]))

# A shell's background job ignores SIGINT, and so would the programs on which tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A rank that waits yields its core, and would lose a whole time slice to any other test there. So
# each of xdist's workers keeps to one core, with all that it starts. Tests marked `serial` run
# afterwards, on all cores.
if WORKER is not None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[WORKER % len(cores)]])


def pytest_collection_modifyitems(config, items):
    """Leaves out the full-size tests, unless LOCKSTEP_TEST_LONG=1 or -m asks for them."""
    if LONG or "long" in config.option.markexpr:
        return
    long = [item for item in items if item.get_closest_marker("long")]
    config.hook.pytest_deselected(items=long)
    items[:] = [item for item in items if item not in long]


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Takes a name and a function that fills a folder. Workers share it, so never change it."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if own.name.startswith("popen-gw") else own

    def folder(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                draft = tmp_path_factory.mktemp("draft")
                fill(draft)
                draft.rename(root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def default_model():
    """The default model's folder in the hub cache."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def vlm(made_once):
    """A tiny SmolVLM's folder."""
    from support.tiny_vlm import save_vlm

    return made_once("vlm", save_vlm)


@pytest.fixture(scope="session")
def tiny(made_once):
    """Takes a name of tiny_models.CONFIGS, and returns the model's folder."""
    from support.tiny_models import save_model

    return lambda name: made_once(name, lambda folder: save_model(name, folder))


@pytest.fixture(scope="session")
def quantized(made_once):
    """Takes a name of quantized.MODELS, and returns the model's Checkpoints."""
    from support.quantized import Checkpoints

    return lambda name: Checkpoints(
        name, made_once(f"quantized-{name}", lambda root: Checkpoints(name, root).save())
    )


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    """The same, but it copies the model into tmp_path, for the test to change."""
    return lambda name: shutil.copytree(tiny(name), tmp_path, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def worded(made_once, default_model):
    """The folder of a tiny model with the default model's tokenizer."""
    from support.worded_model import save_worded_model

    return made_once("worded", lambda folder: save_worded_model(folder, default_model))


@pytest.fixture(scope="session")
def scripted(made_once):
    """The folder of a tiny model that reasons and calls tools."""
    from support.scripted_model import save_scripted_model

    return made_once("scripted", save_scripted_model)


@pytest.fixture
def jsonschema(monkeypatch):
    from support.environments import environment

    monkeypatch.syspath_prepend(environment("jsonschema")["PYTHONPATH"].split(":")[0])
    import jsonschema

    return jsonschema
