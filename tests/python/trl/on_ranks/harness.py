"""Builds TRL's stock trainers and watches them train. Importing TRL is slow, so a program runs
several checks, and writes down how each one ended."""

import copy
import json
import os
import sys
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
import trl
from accelerate.state import AcceleratorState
from grpo_trl import problems
from peft import LoraConfig
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer  # Before enable(), as in a program that has it added.

import lockstep
import lockstep.integrations.trl

GIVEN = json.loads(sys.argv[1])
"""`model`, `servers`, `folder` and whatever else the test has prepared."""
RANK = int(os.environ.get("RANK", 0))
FILTERED = {"chat": True, "temperature": 0.7, "top_k": 20}


def varied_reward(completion_ids, **columns):
    """It differs within a group, so that each step changes even a random model's weights."""
    return [float(sum(ids) % 7) for ids in completion_ids]


def without_none(given):
    return {name: value for name, value in given.items() if value is not None}


def make_trainer(
    mode, *, model=None, chat=False, lora=False, align=False, kind="GRPO", arguments=None, **changes
):
    settings = {
        "use_vllm": True,
        "vllm_mode": mode,
        "vllm_server_base_url": GIVEN["servers"]["bfloat16" if align else "float32"],
        "vllm_group_port": 0,
        "output_dir": tempfile.mkdtemp(dir=GIVEN["folder"]),
        "max_steps": 2,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 3,
        "use_cpu": True,
        "bf16": align,  # Unless it is aligned, bfloat16 is slow on most CPUs.
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | changes
    arguments = {"reward_funcs": varied_reward, "train_dataset": problems(chat)} | (arguments or {})
    if lora:
        arguments["peft_config"] = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    classes = {"GRPO": (GRPOConfig, GRPOTrainer)}.get(kind)
    config, trainer = classes or (getattr(trl, f"{kind}Config"), getattr(trl, f"{kind}Trainer"))
    settings, arguments = (without_none(given) for given in (settings, arguments))
    made = trainer(model or GIVEN["model"], args=config(**settings), **arguments)
    made.remove_callback(PrinterCallback)
    if align:
        lockstep.integrations.trl.align(made)
    return made


def engine_of(trainer):
    generation = trainer.vllm_generation
    is_served = generation.mode == "server"
    return lockstep.Client(generation.server_base_url) if is_served else generation.llm


def trainers_digest(trainer, dtype):
    """From the state dict, and with PEFT's own merge, so by none of the code that sends them."""
    model = trainer.vllm_generation.model
    if not hasattr(model, "peft_config"):
        return lockstep.digest(model.state_dict(), dtype)
    if "_compute_loss" not in vars(trainer):
        with torch.random.fork_rng(devices=[]):
            return lockstep.digest(copy.deepcopy(model).merge_and_unload().state_dict(), dtype)
    tensors = model.state_dict()
    base = {name: tensor for name, tensor in tensors.items() if "lora_" not in name}
    adapter = (tensors, model.peft_config["default"])
    return lockstep.digest(base, dtype, adapters={"trl-policy": adapter})


@dataclass
class Run:
    completions: list = field(default_factory=list)
    digests: list = field(default_factory=list)
    """Of the weights that sampled at each step, and of those after the last."""
    log: list = field(default_factory=list, compare=False)

    def column(self, name):
        return [entry[name] for entry in self.log if name in entry]

    @property
    def gaps(self):
        return self.column("sampling/sampling_logp_difference/max")


def train(trainer, **arguments):
    """At each rollout and at the end, the engine must hold exactly the trainer's weights."""
    run, generation = Run(), trainer.vllm_generation
    sample = generation.engine.sample

    def compare_digests():
        run.digests.append(engine_of(trainer).weights_digest())
        assert run.digests[-1] == trainers_digest(trainer, generation.engine.dtype)

    def watched(*given):
        samples = sample(*given)
        run.completions.append([one.token_ids for one in samples])
        compare_digests()
        return samples

    generation.engine.sample = watched
    trainer.train(**arguments)
    generation.engine.sample = sample
    generation.sync_weights()
    compare_digests()
    trainer.accelerator.wait_for_everyone()
    if generation.mode == "server" and RANK == 0:  # The next trainer gets the server as it was.
        if "+" in run.digests[-1]:
            engine_of(trainer).remove_adapter("trl-policy")
        generation.vllm_client.close_communicator()
    run.log = trainer.state.log_history
    return run


def run_checks(namespace):
    """Runs its check_* functions, or those that the test names. They call enable() first."""
    outcomes = {}
    for name, check in list(namespace.items()):
        if name.startswith("check_") and name in GIVEN.get("checks", [name]):
            lockstep.integrations.trl.enable()
            try:
                check()
                outcomes[name] = ""
            except BaseException:
                outcomes[name] = traceback.format_exc()
                if "WORLD_SIZE" in os.environ:
                    raise  # The other processes would wait for this one.
            AcceleratorState._reset_state()
    if RANK == 0:
        Path(GIVEN["folder"], "outcomes.json").write_text(json.dumps(outcomes))
