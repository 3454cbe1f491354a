"""Building the torch plugin, finding it, and the errors when it doesn't fit."""

import json
import shutil
import sys

import pytest
import torch
from support import cli
from support.llm import run, script
from support.paths import BIN, BUILD, PACKAGES

PLUGINS = BUILD / "lib/lockstep/plugins"


def refusal(platform, tiny, **options):
    flags = ["-m", tiny("qwen2"), "--platform", platform]
    return cli.lockstep("info", *flags, status=2, **options).stderr


def test_the_core_links_no_torch_and_listing_loads_none():
    assert "torch" not in run("ldd", BIN / "lockstep").stdout.replace(str(BUILD), "")
    listing = cli.lockstep("info", "--json", env={"LD_DEBUG": "files"})
    assert {"torch:cpu", "torch:cuda", "torch:npu"} <= set(json.loads(listing.stdout)["platforms"])
    assert "libtorch" not in listing.stderr


def test_it_is_built_against_cuda_and_a_missing_device_is_an_error(tiny):
    assert torch.version.cuda
    assert "libtorch_cuda.so" in run("readelf", "-d", PLUGINS / "torch/cuda.so").stdout
    no_devices = {"CUDA_VISIBLE_DEVICES": ""}
    assert "torch:cuda finds no device" in refusal("torch:cuda", tiny, env=no_devices)
    assert "torch:npu needs torch_npu" in refusal("torch:npu", tiny)


def test_another_version_of_torch_is_an_error(tiny, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "version.py").write_text("__version__ = '2.0.1+cpu'\n")
    library = tmp_path / "lib/libtorch_cpu.so"
    run("c++", "-shared", "-xc++", "/dev/null", "-Wl,-soname,libtorch_cpu.so", "-o", library)
    error = refusal("torch:cpu", tiny, env={"LD_PRELOAD": str(library)})
    assert f"built for torch {torch.__version__}, but {tmp_path} has 2.0.1+cpu; rebuild" in error


def test_a_program_without_python_imports_the_vendors_package_itself(tiny, tmp_path):
    shutil.copy(PLUGINS / "torch.so", tmp_path)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/npu.so").touch()
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch_npu.py").write_text(
        "import torch\nraise OSError(f'no driver beside torch {torch.__version__}')"
    )
    env = {"LOCKSTEP_PLUGIN_PATH": str(tmp_path), "PYTHONPATH": str(tmp_path / "site")}
    cause = f"cannot start torch_npu: OSError('no driver beside torch {torch.__version__}')"
    assert cause in refusal("torch:npu", tiny, env=env)


def test_an_entry_point_adds_plugins_for_python_its_workers_and_the_command(tiny, tmp_path):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/__init__.py").write_text("raise SystemExit('it need not be imported')")
    shutil.copy(BUILD / "tests/platforms/strict.so", tmp_path / "vendor")
    (metadata := tmp_path / "vendor-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[lockstep.plugins]\nstrict = vendor\n")
    env = {"PYTHONPATH": f"{PACKAGES}:{tmp_path}"}

    source = "import lockstep, sys; lockstep.LLM(sys.argv[1], platform='strict', tp=2).shutdown()"
    run(*script(source, tiny("qwen2")), env=env)
    listing = run(sys.executable, "-m", "lockstep", "info", "--json", env=env).stdout
    assert "strict" in json.loads(listing)["platforms"]


@pytest.mark.long
def test_it_builds_beside_an_installed_tree(tiny, tmp_path):
    prefix = tmp_path / "with a space"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    run(sys.executable, "-m", "lockstep.build_torch_plugin", "--prefix", prefix, timeout=1800)
    flags = ["-m", tiny("qwen2"), "--platform", "torch:cpu", "--tp", 2, "--temperature", 0]
    row = cli.to_jsonl([{"prompt_token_ids": [1, 2, 3], "max_tokens": 4}])
    found = run(prefix / "bin/lockstep", "generate", *flags, "-i", "-", input=row).stdout
    assert found == cli.lockstep("generate", *flags, "-i", "-", input=row).stdout
