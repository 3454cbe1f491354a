"""For TRL's trainers. See docs/guides/trl.md."""

from pathlib import Path
from typing import Any

from lockstep._core import InvalidArgument

__all__ = ["align", "enable"]


def enable(**engine_options: Any) -> None:
    """Makes the trainers that are built afterwards use Lockstep wherever they would use vLLM.

    The options are those of LLM, and go to the engines of vllm_mode="colocate".
    """
    from lockstep._trl.install import install

    install(engine_options)


def align(trainer: Any, enabled: bool = True, **options: Any) -> None:
    """Aligns a GRPOTrainer's models, and has it take its log-probabilities from them.

    TRL otherwise multiplies by the head's weight itself. The options are those of lockstep.align,
    and after enable() dtype, max_model_len, quantization and kv_cache_dtype are the engine's.
    """
    from lockstep import alignment
    from lockstep._trl.scoring import LOSS, SCORE, Hooks

    if not (hasattr(trainer, SCORE) and hasattr(trainer, LOSS)):
        raise InvalidArgument(f"a {type(trainer).__name__} does not work as GRPOTrainer does")
    generation: Any = getattr(trainer, "vllm_generation", None)
    is_ours = hasattr(generation, "note_alignment")
    if is_ours and options.setdefault("dtype", generation.engine.dtype) != generation.engine.dtype:
        raise InvalidArgument(
            f"dtype is {options['dtype']}, but the engine computes in {generation.engine.dtype}"
        )
    if is_ours:
        options.setdefault("max_model_len", generation.engine.max_model_len)
        options.setdefault("quantization", generation.engine.quantization)
        options.setdefault("kv_cache_dtype", generation.engine.kv_cache_dtype)
    for model in (trainer.model, trainer.ref_model):
        if model is not None:
            alignment.align(model, enabled, **options)
    if is_ours:
        generation.note_alignment(enabled, Path(trainer.args.output_dir))
    for name in (SCORE, LOSS):
        vars(trainer).pop(name, None)
    if enabled:
        hooks = Hooks(trainer)
        vars(trainer).update({SCORE: hooks.score, LOSS: hooks.compute_loss})
