"""The commands and snippets of the README, the first page and the guides work.

support/pages.py has the rules for writing them. The long tier runs them on the real models. The
quick tier gives them a hub cache of their own, with a tiny random model under each name.
"""

import shutil

import pytest
from support.environments import environment
from support.pages import run_page
from support.paths import DEFAULT_MODEL, LONG, ROOT, TRAINED_MOE
from support.tiny_models import save_model
from support.tiny_vlm import TRAINED_VLM, save_vlm
from support.worded_model import TINY_CONFIG, save_worded_model

PAGES = [ROOT / "README.md", ROOT / "docs/index.md", *sorted(ROOT.glob("docs/guides/*.md"))]


def snapshot(cache, name):
    """Makes the folder in which the cache keeps the files of the model's main branch."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


@pytest.fixture(scope="module")
def hub(tmp_path_factory, default_model):
    """The environment that chooses the models."""
    if LONG:
        return {}
    cache = tmp_path_factory.mktemp("hub")
    save_worded_model(snapshot(cache, DEFAULT_MODEL), default_model)
    save_vlm(snapshot(cache, TRAINED_VLM))
    moe = snapshot(cache, TRAINED_MOE)
    save_model("granite-moe", moe, vocab_size=TINY_CONFIG["vocab_size"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(default_model / name, moe)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, hub, tmp_path):
    frameworks = environment("trl") if page.stem == "trl" else {}
    run_page(page.read_text(), tmp_path, hub | frameworks)
