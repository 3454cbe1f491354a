import shutil

import pytest


@pytest.fixture(scope="session")
def model(worded):
    return worded


@pytest.fixture
def model_copy(model, tmp_path):
    """The same, for a test to damage."""
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOCKSTEP_LOG_LEVEL", raising=False)
