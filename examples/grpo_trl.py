"""TRL's GRPOTrainer, with its rollouts from a VerlEngine or a server. See docs/guides/training.md.

torchrun --standalone --nproc-per-node 1 examples/grpo_trl.py [--server http://127.0.0.1:8000]
"""

import argparse
import random
from typing import Any

import torch.distributed as dist
from datasets import Dataset
from grpo_task import ANSWER_TOKENS, as_conversation, encode, group_seed, make_problem, reward
from torch.distributed.device_mesh import init_device_mesh
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

import lockstep.integrations.trl
from lockstep import Client, VerlEngine


def own_engine(model: str) -> VerlEngine:
    """TRL gives each rank its own prompts, so each has its own engine."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("dp", "tp"))
    return VerlEngine(mesh["tp"], model_path=model, load_format="dummy")


class Rollout:
    """A `rollout_func`."""

    def __init__(self, engine: VerlEngine | Client) -> None:
        self.engine = engine

    def send_weights(self, weights: dict[str, Any]) -> None:
        if isinstance(self.engine, VerlEngine):
            self.engine.update_weights_from_tensor(weights)
            return
        if dist.get_rank() == 0:  # All ranks share the server.
            self.engine.update_weights(weights)
        dist.barrier()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        self.send_weights(trainer.model.state_dict())
        config, step = trainer.args, trainer.state.global_step
        prompt_ids = [encode(trainer.processing_class, prompt) for prompt in prompts]
        settings = {
            "max_new_tokens": config.max_completion_length,
            "temperature": config.temperature,
            "top_k": config.top_k or 0,
            "top_p": config.top_p,
            "min_p": config.min_p or 0,
            "repetition_penalty": config.repetition_penalty,
        }
        # TRL has repeated each prompt num_generations times, so each row is one sample.
        rows = range(dist.get_rank() * len(prompts), (dist.get_rank() + 1) * len(prompts))
        params = [settings | {"sampling_seed": group_seed(config.seed, step, row)} for row in rows]
        replies = self.engine.generate(
            input_ids=prompt_ids, sampling_params=params, return_logprob=True
        )
        scores = [reply["meta_info"]["output_token_logprobs"] for reply in replies]
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [reply["output_ids"] for reply in replies],
            "logprobs": [[logprob for logprob, _, _ in entries] for entries in scores],
        }


def names_last_word(
    completions: list[Any], answer: list[str], **columns: Any
) -> list[float | None]:
    texts = [own if isinstance(own, str) else own[-1]["content"] for own in completions]
    return [reward(text, word) for text, word in zip(texts, answer, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output-dir", default="grpo-trl")
    parser.add_argument("--server", help="the URL of a `lockstep serve --enable-control`")
    parser.add_argument("--chat", action="store_true", help="ask each question as a user's message")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rng = random.Random(0)
    prompts, answers = zip(*(make_problem(rng) for _ in range(1000)), strict=True)
    asked = [as_conversation(prompt) if args.chat else prompt for prompt in prompts]
    config = GRPOConfig(
        output_dir=args.output_dir,
        max_steps=args.steps,
        learning_rate=1e-4,
        per_device_train_batch_size=64,
        num_generations=8,
        max_completion_length=ANSWER_TOKENS,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        gradient_checkpointing=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=args.model,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": asked, "answer": answers}),
        reward_funcs=names_last_word,
        rollout_func=Rollout(Client(args.server) if args.server else own_engine(args.model)),
    )
    lockstep.integrations.trl.align(trainer)
    trainer.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
