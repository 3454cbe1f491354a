import shutil

import pytest
from support.worded_model import save_worded_model


@pytest.fixture(scope="session")
def model(tmp_path_factory, default_model):
    return save_worded_model(tmp_path_factory.mktemp("model"), default_model)


@pytest.fixture
def model_copy(model, tmp_path):
    """The same, for a test to damage."""
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOCKSTEP_LOG_LEVEL", raising=False)
