"""For the tests of the torch plugin, which scripts/test builds with its mock accelerator."""

import pytest
from support import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Takes a name of tiny_models.CONFIGS, and returns the model's folder."""
    root = tmp_path_factory.mktemp("tiny")

    def folder(name):
        if not (root / name).exists():
            tiny_models.save_model(name, root / name)
        return root / name

    return folder
