"""AsyncGRPOTrainer, with its own rollout process. Two things that need a GPU are replaced."""

import lockstep.integrations.trl

lockstep.integrations.trl.enable()  # First, so that the test's broken vLLM is never imported.

# ruff: noqa: E402
import itertools
import sys
import tempfile
from types import SimpleNamespace

import torch
from grpo_trl import problems
from harness import GIVEN, run_checks, varied_reward
from peft import LoraConfig
from torch.nn.attention.bias import causal_lower_right
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer import async_grpo_trainer

SERVER = GIVEN["servers"]["float32"]


def attend(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **others):
    """flash_attn_varlen_func, on a CPU."""
    outputs = []
    for rows, keys in zip(*map(itertools.pairwise, (cu_seqlens_q, cu_seqlens_k)), strict=True):
        parts = query[slice(*rows)], key[slice(*keys)], value[slice(*keys)]
        q, k, v = (part.transpose(0, 1) for part in parts)
        mask = causal_lower_right(q.shape[1], k.shape[1])._materialize(q.device)
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, scale=softmax_scale, enable_gqa=True
            ).transpose(0, 1)
        )
    return torch.cat(outputs)


async_grpo_trainer._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attend)
async_grpo_trainer.get_peak_flops_per_device = lambda *given: None


def trained(peft_config=None, **changes):
    config = AsyncGRPOConfig(
        tempfile.mkdtemp(dir=GIVEN["folder"]),
        vllm_server_base_url=SERVER,
        max_steps=3,
        learning_rate=1e-2,
        num_generations=4,
        max_completion_length=4,
        max_concurrent_rollouts=8,
        token_budget=128,
        max_staleness=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **changes,
    )
    trainer = AsyncGRPOTrainer(
        GIVEN["model"], varied_reward, config, problems(chat=True), peft_config=peft_config
    )
    trainer.train()
    # Later steps also train on stale samples.
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4
    return trainer


def check_it_broadcasts_weights_while_rollouts_with_masks_go_on():
    server = lockstep.Client(SERVER)
    before = server.weight_version
    trainer = trained(temperature=0.7, top_k=20)
    assert (server.weight_version, server.status()) == (before + 4, "ok")
    assert server.weights_digest() == lockstep.digest(trainer.model.state_dict(), "float32")
    assert "vllm" not in sys.modules


def check_it_publishes_adapters():
    server = lockstep.Client(SERVER)
    before = server.update_weights_from_disk(GIVEN["model"])
    trainer = trained(LoraConfig(r=4, target_modules="all-linear"))
    models = [card["id"] for card in server._call("GET", "/v1/models")["data"]]
    assert f"trl-policy-v{trainer.model_version}" in models and server.weight_version == before


if __name__ == "__main__":
    run_checks(globals())
