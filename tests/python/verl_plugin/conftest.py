import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.environments import environment
from support.paths import ROOT
from support.ray_cluster import ray_cluster

ON_RAY = Path(__file__).parent / "on_ray"
ON_A_CPU = {
    "VERL_USE_EXTERNAL_MODULES": "cpu_platform",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # Its FSDP engine is registered for that device alone.
    "USE_HUB_KERNELS": "NO",  # transformers cannot apply them to FSDP's empty models.
}


@pytest.fixture(scope="session")
def installed_metadata(made_once):
    """The package's dist-info folder, as the build backend makes it for pip."""

    def prepare(folder):
        hook = "import scikit_build_core.build as b; b.prepare_metadata_for_build_wheel"
        subprocess.run([sys.executable, "-c", f"{hook}({str(folder)!r})"], cwd=ROOT, check=True)

    return made_once("dist-info", prepare)


@pytest.fixture(scope="session")
def models(made_once):
    from support.verl_jobs import save_model

    def save(folder):
        for name in ("llama-biases", "qwen3-moe"):
            save_model(name, folder / name)

    return made_once("verl-models", save)


@pytest.fixture
def verl_cluster(installed_metadata, models):
    """Takes each node's number of pretended GPUs. Only its entry point leads verl to the plugin."""

    @contextlib.contextmanager
    def start(*gpus, env=None):
        folders = [environment("verl", "ray")["PYTHONPATH"], str(ON_RAY), str(installed_metadata)]
        env = (
            ON_A_CPU | {"PYTHONPATH": os.pathsep.join(folders), "MODELS": str(models)} | (env or {})
        )
        with ray_cluster(*({"num_cpus": 32, "num_gpus": n} for n in gpus), env=env) as cluster:
            yield cluster

    return start
