"""scripts/environment lets no resolver choose what the frameworks' tests run."""

import os
import shutil
import subprocess

import pytest
from support.paths import ROOT


@pytest.mark.parametrize("line", ["ray", "ray>=2", "ray==2.*", "ray[data]==2.61.0", "-r other.txt"])
def test_only_exact_pins_are_installed(tmp_path, line):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "tests/environments").mkdir(parents=True)
    (tmp_path / "tests/environments/loose.txt").write_text(f"# A comment\n{line}\n")
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [tmp_path / "scripts/environment", "loose"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode != 0 and "must be NAME==VERSION" in result.stderr
    assert not result.stdout and not list((tmp_path / "cache/lockstep/environments").iterdir())
