"""scripts/run builds the plugins of tools that were installed after its first build."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.paths import ROOT

# What scripts/run does, but it lists the commands of the build in place of running them.
DRY_BUILD = f"""
source "{ROOT}/scripts/setup.sh"
build_targets() {{ ninja -C "$build" -t commands "$@"; }}
build_cli
"""
HIDE = 'for folder; do mount -t tmpfs none "$folder"; done\n'


def build_commands(folder, *hidden):
    """With these folders empty, as if their packages were not installed."""
    shell = ["unshare", "--user", "--map-root-user", "--mount", "bash", "-euo", "pipefail", "-c"]
    env = os.environ | {"LOCKSTEP_BUILD_DIR": str(folder)}
    command = [*shell, HIDE + DRY_BUILD, "bash", *hidden]
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
    if result.stderr.startswith("unshare:"):
        pytest.skip(f"mount namespaces are not allowed here: {result.stderr.strip()}")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_building_again_finds_what_has_been_installed_since(tmp_path):
    hidden, wanted = ["/usr/include/gloo"], ["gloo.so"]
    if nvcc := shutil.which("nvcc"):
        toolkit = Path(nvcc).resolve().parents[1]
        if toolkit != Path("/usr"):
            hidden, wanted = [*hidden, toolkit], [*wanted, "cuda.so"]

    before = build_commands(tmp_path, *hidden)
    assert not any(f"plugins/{plugin}" in before for plugin in wanted)
    after = build_commands(tmp_path)
    assert all(f"plugins/{plugin}" in after for plugin in wanted)

    configured = (tmp_path / "build.ninja").stat().st_mtime_ns
    build_commands(tmp_path)
    assert (tmp_path / "build.ninja").stat().st_mtime_ns == configured
