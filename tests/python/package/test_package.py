"""The wheel, installed in a new environment outside the checkout, and the stubs."""

import ast
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support import cli
from support.llm import run
from support.paths import BUILD, ROOT

import lockstep

# Hides the build folder's package from the new environment.
ALONE = {"PYTHONPATH": ""}
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

MAIN_JOB = """
import sys
from lockstep import LLM, SamplingParams
llm = LLM(sys.argv[1], tensor_parallel_size=2, backend="gloo")
params = SamplingParams(temperature=0, max_tokens=8)
print(llm.generate(sys.argv[2], params, use_tqdm=False)[0].outputs[0].text)
"""


def new_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


def install(environment, *args):
    run(*PIP, "--python", environment / "bin/python", "install", *args, env=ALONE, timeout=3600)


def assert_runs_the_main_job(environment, model):
    prompt = "The capital of France is"
    args = ["generate", "-m", model, "--tp", 2, "--temperature", 0, "--max-tokens", 8, prompt]
    wanted = cli.lockstep(*args).stdout
    assert "Paris" in wanted
    for command in (["lockstep", *args], ["python", "-c", MAIN_JOB, model, prompt]):
        program = environment / "bin" / command[0]
        assert run(program, *command[1:], env=ALONE, cwd=environment).stdout == wanted


def as_in_the_build(folder):
    """pip's options for the build folder's compiler and flags, whose objects are in ccache."""
    (compiler,) = re.findall("CMAKE_CXX_COMPILER:.*=(.*)", (BUILD / "CMakeCache.txt").read_text())
    defined = [f"cmake.define.CMAKE_CXX_COMPILER={compiler}", "cmake.define.LOCKSTEP_WERROR=ON"]
    return [f"--config-settings={value}" for value in (f"build-dir={folder}", *defined)]


def build_wheel(folder):
    scratch = f"{BUILD}-wheel"
    try:
        options = ["--no-build-isolation", "--no-deps", "-w", folder, *as_in_the_build(scratch)]
        run(*PIP, "wheel", *options, ROOT, env=ALONE, timeout=3600)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@pytest.fixture(scope="module")
def wheel(made_once):
    (path,) = made_once("wheel", build_wheel).glob(f"lockstep_engine-{lockstep.__version__}-*.whl")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = new_environment(tmp_path_factory.mktemp("with a space"))
    install(environment, "--no-deps", wheel)
    return environment


def test_the_wheel_runs_the_main_job(installed, default_model):
    assert_runs_the_main_job(installed, default_model)


def test_the_wheel_is_complete_and_holds_each_library_once(wheel):
    names = {name.removeprefix("lockstep/") for name in zipfile.ZipFile(wheel).namelist()}
    headers = {str(path.relative_to(ROOT)) for path in ROOT.glob("include/**/*.h")}
    assert names >= {"py.typed", "_core.pyi", "lib/cmake/lockstep/lockstepConfig.cmake", *headers}
    libraries = sorted(Path(name).name for name in names if name.startswith("lib/lib"))
    assert libraries == ["liblockstep.so.0", "liblockstep_comm.so.0"]
    cuda = "lib/lockstep/plugins/cuda.so"
    assert (cuda in names) == (BUILD / cuda).exists()


def test_the_wheel_exports_only_our_symbols_and_needs_no_build_folder(installed):
    libraries = list(installed.glob("lib/*/site-packages/lockstep/**/*.so*"))
    assert len(libraries) >= 4
    ours = re.compile(r"((typeinfo|typeinfo name|vtable) for )?lockstep(::|_plugin)|PyInit__core")
    for library in libraries:
        exported = run("nm", "-DCj", "--defined-only", library).stdout.splitlines()
        # The grammar library keeps its own names, and is loaded where no other can see them.
        if "grammar" not in library.relative_to(installed).parts:
            assert exported and [name for name in exported if not ours.match(name)] == []
        assert str(BUILD) not in run("readelf", "--dynamic", library).stdout


def test_cmake_finds_the_wheels_library(installed, tmp_path):
    (package,) = installed.glob("lib/*/site-packages/lockstep")
    example = ROOT / "examples/cpp"
    run("cmake", "-GNinja", "-S", example, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={package}")
    run("cmake", "--build", tmp_path)
    assert str(package) in run("ldd", tmp_path / "stream_and_abort").stdout


def test_a_source_build_that_lacks_libraries_prints_the_apt_line(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("spdlog", "CLI11")]
    result = run("cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, *hidden, status=1)
    assert "sudo apt-get install libspdlog-dev libcli11-dev\n" in result.stderr


def test_without_nvcc_the_build_leaves_the_cuda_platform_out(tmp_path):
    configure = ["cmake", "-GNinja", "-S", ROOT, "-B", tmp_path]
    run(*configure, "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON")
    assert "cuda" not in run("ninja", "-C", tmp_path, "-t", "inputs", "lockstep_program").stdout
    assert "needs a working nvcc" in run(*configure, "-DLOCKSTEP_CUDA=ON", status=1).stderr


def test_the_stub_declares_every_name_and_gives_each_result_a_type():
    stub = ast.parse((BUILD / "python/lockstep/_core.pyi").read_text())
    declared = {node.name for node in stub.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    declared |= {node.target.id for node in stub.body if isinstance(node, ast.AnnAssign)}
    assert declared == {name for name in vars(lockstep._core) if not name.startswith("_")}
    functions = [node for node in ast.walk(stub) if isinstance(node, ast.FunctionDef)]
    # nanobind quotes the C++ name of a type that it does not know.
    vague = re.compile(r"object|list|dict|tuple|.*::.*")
    assert [one.name for one in functions if vague.fullmatch(ast.unparse(one.returns))] == []


@pytest.mark.long
def test_pip_installs_from_a_git_url(tmp_path, default_model):
    environment = new_environment(tmp_path)
    install(environment, *as_in_the_build("build-wheel"), f"git+{ROOT.as_uri()}")
    assert_runs_the_main_job(environment, default_model)
