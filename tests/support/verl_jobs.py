"""What verl needs in order to run on a CPU: a tiny model with a tokenizer, and its settings."""

import string

import tokenizers
import transformers
from support import tiny_models

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The models have twice as many ids, so half of all draws would be padding, were it not banned.
WORDS = [*SPECIAL, *string.printable[:94], "Ġ", "Ċ"]
LONGEST = 65536


def save_model(name, folder, **changes):
    tiny_models.save_model(name, folder, max_position_embeddings=LONGEST, **changes)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=TEMPLATE
    ).save_pretrained(folder)


def overrides(model, gpus=1, **rollout):
    """Hydra's arguments. Only the first is about Lockstep; the others are about size or the CPU."""
    rollout = {"tensor_model_parallel_size": 1, "dtype": "float32"} | rollout
    actor = "actor_rollout_ref.actor"
    return [
        "actor_rollout_ref.rollout.name=lockstep",
        *(f"++actor_rollout_ref.rollout.{key}={value}" for key, value in rollout.items()),
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=16",
        "actor_rollout_ref.rollout.agent.num_workers=1",
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.model.use_remove_padding=False",
        "actor_rollout_ref.model.enable_gradient_checkpointing=False",
        "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
        f"{actor}.strategy=fsdp2",
        f"{actor}.use_torch_compile=False",
        f"{actor}.fsdp_config.use_torch_compile=False",
        f"+{actor}.fsdp_config.mixed_precision.param_dtype=fp32",
        f"{actor}.ppo_micro_batch_size_per_gpu=16",
        f"trainer.n_gpus_per_node={gpus}",
        "trainer.device=cpu",
        "data.max_prompt_length=64",
        "data.max_response_length=12",
    ]


def file_checkpoints(folder):
    """The keys of `rollout` with which standalone replicas get their weights."""
    return {
        "nnodes": 1,
        "checkpoint_engine.backend": "files",
        "checkpoint_engine.custom_backend_module": "file_checkpoints",
        "checkpoint_engine.engine_kwargs.files.folder": folder,
    }
