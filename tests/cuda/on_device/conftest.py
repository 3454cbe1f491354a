"""The checks that scripts/gpu-check runs on LOCKSTEP_TEST_PLATFORM. It names their files."""

import pytest
from support.device_models import MODELS
from support.tiny_models import save_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Takes a name of MODELS, and returns the model's folder."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            family, changes = MODELS[name]
            save_model(family, root / name, **changes)
        return root / name

    return folder
