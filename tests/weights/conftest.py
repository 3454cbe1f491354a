import itertools

import pytest
from support.worded_model import save_worded_model


@pytest.fixture
def save(tmp_path, default_model):
    """Saves a tiny model in a new folder. It takes the weights' seed and changes to the config."""
    numbers = itertools.count()

    def in_new_folder(seed=0, **changes):
        folder = tmp_path / f"model{next(numbers)}"
        folder.mkdir()
        return save_worded_model(folder, default_model, seed, **changes)

    return in_new_folder
