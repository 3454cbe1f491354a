"""The object through which TRL's trainers sync their weights and get their rollouts."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from trl.generation import vllm_generation

from lockstep._core import InvalidArgument
from lockstep._trl import policy
from lockstep._trl.client import warn_if_unlike
from lockstep._trl.colocated import ColocatedEngine
from lockstep._trl.groups import Sample, first_seed, group_rows
from lockstep._trl.served import ServedEngine

_CHOSEN_BY_US = ("model", "seed", "load_format", "logprobs_mode", "generation_config", "rendezvous")


class Generation(vllm_generation.VLLMGeneration):
    """Each process seeds its own rows, so the mode and the engines' layout change no sample."""

    engine_options: ClassVar[dict[str, Any]] = {}
    """Those that enable() was given."""

    engine: ColocatedEngine | ServedEngine

    def _init_vllm(self) -> None:
        if "n" in self.generation_kwargs:
            raise InvalidArgument("generation_kwargs cannot set n; set num_generations")
        self._is_aligned = False
        self._adapter_dir: Path | None = None
        self._has_base = False
        self._is_current = self.mode == "server"  # A server starts from a checkpoint of its own.
        self._sleeps = self.mode == "colocate" and self.enable_sleep_mode
        if self.mode == "server":
            self._connect()
        elif self.mode == "colocate":
            self._colocate()
        else:
            raise InvalidArgument(f"vllm_mode is {self.mode!r}; it must be server or colocate")
        self.accelerator.wait_for_everyone()

    def _connect(self) -> None:
        if self.engine_options:
            raise InvalidArgument(
                f"enable() was given {', '.join(self.engine_options)}, but in server mode the "
                "engine's options are flags of `lockstep serve`"
            )
        url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
        self.engine = ServedEngine(self.accelerator, url, self.group_port, self.server_timeout)
        if self.accelerator.is_main_process:
            self.vllm_client = self.engine.client

    def _colocate(self) -> None:
        if self.model_impl not in ("auto", "vllm"):
            raise InvalidArgument(f"vllm_model_impl={self.model_impl!r} is not supported")
        from_config = {
            "tensor_parallel_size": self.tensor_parallel_size,
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "max_model_len": self.max_model_length,
        }
        if taken := self.engine_options.keys() & {*from_config, *_CHOSEN_BY_US}:
            raise InvalidArgument(f"enable() cannot set {min(taken)}, which the trainer decides")
        platform = self.engine_options.get("platform", self.accelerator.device.type)
        dtype = self._trainers_dtype() if platform == "cpu" else "bfloat16"  # cuda has no other.
        defaults = {"max_num_seqs": self.max_num_seqs, "platform": platform, "dtype": dtype}
        options = defaults | from_config | self.engine_options
        self.engine = ColocatedEngine(self.accelerator, self.model, self.processing_class, options)
        self.llm = self.engine.llm
        if not self._sleeps:
            self.llm.wake_up()

    def _trainers_dtype(self) -> str:
        """Rounding to bfloat16 erases most of a small step, which a float32 trainer does see."""
        is_mixed = self.accelerator.mixed_precision != "no"
        return "float32" if self.model.dtype == torch.float32 and not is_mixed else "bfloat16"

    def note_alignment(self, is_aligned: bool, output_dir: Path) -> None:
        """An aligned trainer's adapter is served apart, since a merge would round differently."""
        self._is_aligned = is_aligned
        self._adapter_dir = output_dir if is_aligned and is_peft_model(self.model) else None
        self._has_base = self._is_current = False

    def sync_weights(self) -> None:
        """If it fails, the next rollout tries again, and never samples from what is left."""
        if not self._is_aligned:
            warn_if_unlike(self._trainers_dtype(), self.engine.dtype)
        self._is_current = False
        if self._adapter_dir is None:
            self._send(self._iter_named_params())  # type: ignore[no-untyped-call]
        else:
            with self._dist.gather_params(list(self.model.parameters())):
                self._sync_apart(self._adapter_dir)
        self._is_current = True

    def _sync_apart(self, output_dir: Path) -> None:
        base = policy.base_parameters(self.model)
        if not self._has_base or any(parameter.requires_grad for _, parameter in base):
            self._send(policy.unmerged_weights(self.model))
            self._has_base = True
        self.engine.update_adapter(policy.active_adapter(self.model), output_dir)

    def _send(self, parameters: Iterator[tuple[str, Tensor]]) -> None:
        self.engine.update_weights(itertools.chain(parameters, policy.saved_buffers(self.model)))

    def generate(
        self,
        prompts: list[list[int]],
        images: list[list[Any] | None] | None,
        num_generations: int,
        profiler: Any = None,
    ) -> tuple[Any, ...]:
        """TRL has repeated each prompt, so each row is one sample."""
        settings = self._settings()
        seed = first_seed(settings.pop("seed", None), self.accelerator.process_index)
        adapter = None if self._adapter_dir is None else policy.ADAPTER
        with self._awake(), profiler or contextlib.nullcontext():
            samples = self.engine.sample(group_rows(prompts, images, seed), settings, adapter)
        has_scores = settings["logprobs"] is not None
        wanted = (True, has_scores, has_scores, self.return_sampling_mask)
        columns = ([sample[i] for sample in samples] for i in range(len(Sample._fields)))
        return prompts, *(
            one if is_wanted else None for one, is_wanted in zip(columns, wanted, strict=True)
        )

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        if not self._is_current:
            self.sync_weights()
        if self._sleeps:
            self.llm.wake_up()
        yield
        if self._sleeps:
            self.llm.sleep(level=2)
            self._has_base = self._is_current = False

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "repetition_penalty": self.repetition_penalty,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k or 0,
            "min_p": self.min_p or 0.0,
            "max_tokens": self.max_completion_length,
            "logprobs": self.logprobs,
            "return_sampling_mask": self.return_sampling_mask,
        } | self.generation_kwargs
        if self.structured_outputs_regex is not None:
            if settings.get("structured_outputs") is not None:
                raise InvalidArgument(
                    "give vllm_structured_outputs_regex or structured_outputs, and not both"
                )
            settings["structured_outputs"] = {"regex": self.structured_outputs_regex}
        return settings
