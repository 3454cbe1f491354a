"""Batch jobs give the bytes that version 0.1.0 gave, and those that it began can be finished.

That version wrote released_jobs/outputs, with the flags below. Never write them again with a later
one: if a change must alter a kernel set's bits, `--resume` has to refuse these jobs.
"""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from support.cli import lockstep, to_jsonl
from support.paths import ROOT, TRAINED_MOE

RELEASE = "722a72ae8000"
FOLDER = Path(__file__).parent / "released_jobs"
COMMON = "--load-format dummy --seed 5 --max-tokens 4 --logprobs 0"
JOBS = {
    "dense": "-m dense -i tokens.jsonl",
    "experts": "-m experts -i tokens.jsonl",
    "int8": "-m dense -i tokens.jsonl --quantization int8",
    "adapter": "-m dense -i tokens.jsonl --lora-modules a=adapter --lora a",
    "image": "-m vision -i images.jsonl",
}


def begin(finished, output):
    """Leaves a job as a crash in its second row would have."""
    whole = finished.read_bytes()
    output.write_bytes(whole[: whole.index(b"\n") + 9])
    shutil.copy(f"{finished}.resume", f"{output}.resume")


def assert_same_and_resumable(released, job, folder, **options):
    fresh, resumed = folder / "fresh.jsonl", folder / "resumed.jsonl"
    lockstep(*job, "-o", fresh, **options)
    assert fresh.read_bytes() == released.read_bytes()
    begin(released, resumed)
    lockstep(*job, "-o", resumed, "--resume", "--tp", 2, **options)
    assert resumed.read_bytes() == released.read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm's kernels have other bits")
@pytest.mark.parametrize("name", JOBS)
def test_tiny_jobs(name, tmp_path):
    job = f"generate {JOBS[name]} {COMMON}".split()
    options = {"cwd": FOLDER, "env": {"LOCKSTEP_CPU_ISA": "portable"}}
    assert_same_and_resumable(FOLDER / f"outputs/{name}.jsonl", job, tmp_path, **options)


@pytest.fixture(scope="module")
def released_program(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        pytest.skip("this checkout lacks the release's commit")
    tree = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], cwd=tree, input=archive.stdout, check=True)
    subprocess.run(["cmake", "--preset", "release"], cwd=tree, check=True)
    subprocess.run(["ninja", "-C", "build", "lockstep_program"], cwd=tree, check=True)
    return tree / "build/bin/lockstep"


def adapter_flags(model_folder):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained("adapter")
    return ["--lora-modules", "a=adapter", "--lora", "a"]


def image_flags():
    from support.tiny_vlm import TRAINED_VLM, random_image

    random_image(400, 80).save("strip.png")
    rows = [{"prompt": "Hello"}, {"prompt": "<image>This is", "images": ["strip.png"]}]
    Path("images.jsonl").write_text(to_jsonl(rows))
    return ["-m", TRAINED_VLM, "-i", "images.jsonl"]


@pytest.mark.long
@pytest.mark.serial  # So that the release is built once.
@pytest.mark.parametrize("name", JOBS)
def test_trained_models_on_this_cpus_kernels(name, released_program, default_model, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "n": 2}
    Path("rows.jsonl").write_text(to_jsonl([{"prompt": "Once upon a time", "top_p": 0.9}, chat]))
    prompts = ["-i", "rows.jsonl"]
    flags = {
        "dense": lambda: prompts,
        "experts": lambda: [*prompts, "-m", TRAINED_MOE],
        "int8": lambda: [*prompts, "--quantization", "int8"],
        "adapter": lambda: [*prompts, *adapter_flags(default_model)],
        "image": image_flags,
    }[name]()
    job = ["generate", *flags, *"--seed 1 --max-tokens 16 --logprobs 1".split()]
    subprocess.run([released_program, *job, "-o", "released.jsonl"], check=True)
    assert_same_and_resumable(tmp_path / "released.jsonl", job, tmp_path)
