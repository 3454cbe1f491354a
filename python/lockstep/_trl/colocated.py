"""vllm_mode="colocate": a trainer's processes are the ranks of its engines."""

import copy
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor
from trl.generation.vllm_generation import empty_cache, extract_logprobs

from lockstep import _core
from lockstep._trl.groups import Group, Sample, own_share
from lockstep._trl.policy import ADAPTER, Adapter
from lockstep._verl.options import timeout_of, trainer_ranks_on_host
from lockstep._verl.peers import Peers
from lockstep.llm import LLM
from lockstep.sampling_params import SamplingParams


def _describe_model(model: Any, processing_class: Any, folder: str) -> None:
    """The model's checkpoint lacks what the trainer changed, such as new tokens."""
    config = copy.deepcopy(model.config)
    if (config.to_dict().get("quantization_config") or {}).get("quant_method") == "bitsandbytes":
        del config.quantization_config  # TRL sends those weights dequantised.
    config.save_pretrained(folder)
    model.generation_config.to_json_file(Path(folder, "generation_config.json"))
    processing_class.save_pretrained(folder)


def _engine_size(options: dict[str, Any]) -> int:
    """TRL has no setting for stages, but `enable()` takes ours."""
    stages = options.get("pipeline_parallel_size") or options.get("pp") or 1
    return int(options["tensor_parallel_size"] * stages)


def _placement(accelerator: Accelerator, options: dict[str, Any]) -> dict[str, Any]:
    """The trainer's device, or this process's share of the host's cores and memory."""
    neighbours = trainer_ranks_on_host() if accelerator.num_processes > 1 else 1
    chosen = {"threads": max(1, _core.allowed_cpus() // neighbours)}
    if options["platform"] != "cpu":
        return chosen | {"first_device": accelerator.device.index} | options
    engines = max(1, neighbours // _engine_size(options))
    return (
        chosen | options | {"gpu_memory_utilization": options["gpu_memory_utilization"] / engines}
    )


def _close(llm: LLM, peers: Peers | None, files: tempfile.TemporaryDirectory[str]) -> None:
    llm.shutdown()
    if peers is not None:
        peers.close()
    files.cleanup()


class ColocatedEngine:
    """Neighbouring processes, one for each of its ranks, share one and make the same calls."""

    def __init__(
        self, accelerator: Accelerator, model: Any, processing_class: Any, options: dict[str, Any]
    ) -> None:
        self._peers: Peers | None = None
        options = _placement(accelerator, options)
        if _engine_size(options) > 1:
            options["rendezvous"] = self._meet(options)
        files = tempfile.TemporaryDirectory(prefix="lockstep-trl-")
        _describe_model(model, processing_class, files.name)
        fixed: dict[str, Any] = {"load_format": "dummy", "logprobs_mode": "processed_logprobs"}
        self.llm = LLM(files.name, generation_config="neutral", **fixed, **options)
        weakref.finalize(self, _close, self.llm, self._peers, files)
        self.llm.sleep(level=2)  # It now refuses requests until every tensor has come.

        plan = self.llm.plan()
        self.dtype: str = plan["dtype"]
        self.quantization: str = plan["quantization"]
        self.kv_cache_dtype: str = plan["kv_cache_dtype"]
        self.max_model_len: int = plan["max_model_len"]
        self._is_on_host = plan["platform"] == "cpu"
        # TRL's tool loop reads this of vLLM's class.
        limits = SimpleNamespace(max_model_len=plan["max_model_len"])
        vars(self.llm)["llm_engine"] = SimpleNamespace(model_config=limits)

    def _meet(self, options: dict[str, Any]) -> _core.Rendezvous:
        size = _engine_size(options)
        processes = dist.get_world_size() if dist.is_initialized() else 1
        if processes % size != 0:
            stages = " x pipeline_parallel_size" if size != options["tensor_parallel_size"] else ""
            raise _core.InvalidArgument(
                f"vllm_tensor_parallel_size{stages} is {size}, which must divide the {processes} "
                "processes"
            )
        self._group, _ = dist.new_subgroups(size)
        peers = self._peers = Peers(dist.get_process_group_ranks(self._group), timeout_of(options))
        where = peers.meeting
        return _core.Rendezvous(where.host, where.port, peers.index, size, "engine", where.secret)

    def update_weights(self, named_tensors: Iterator[tuple[str, Tensor]]) -> None:
        if self._is_on_host:
            named_tensors = ((name, tensor.cpu()) for name, tensor in named_tensors)
        if self.llm.is_sleeping():
            empty_cache()  # The engine cannot take what torch's allocator keeps.
        self.llm.update_weights(named_tensors)

    def update_adapter(self, adapter: Adapter, output_dir: Path) -> None:
        self.llm.update_adapter(ADAPTER, adapter.tensors, adapter.config)

    def sample(
        self, groups: list[Group], settings: dict[str, Any], adapter: str | None
    ) -> list[Sample]:
        if (peers := self._peers) is None:
            return self._generate(groups, settings, adapter)
        by_process: list[Any] = [None] * len(peers.ranks)
        dist.all_gather_object(by_process, groups, self._group)
        everyones = [group for theirs in by_process for group in theirs]
        samples = peers.outcomes.from_first(lambda: self._generate(everyones, settings, adapter))
        return own_share(samples, by_process, peers.index)

    def _generate(
        self, groups: list[Group], settings: dict[str, Any], adapter: str | None
    ) -> list[Sample]:
        if not groups:
            return []
        outputs = self.llm.generate(
            [_prompt_of(group) for group in groups],
            [SamplingParams(**settings, n=group.n, seed=group.seed) for group in groups],
            use_tqdm=False,
            lora_request=adapter,
        )
        samples = [sample for output in outputs for sample in output.outputs]
        logprobs, ids = (column or [None] * len(samples) for column in extract_logprobs(outputs))
        return [
            Sample(sample.token_ids, logprobs[row], ids[row], sample.sampling_mask)
            for row, sample in enumerate(samples)
        ]


def _prompt_of(group: Group) -> Any:
    images = {"multi_modal_data": {"image": group.images}} if group.images else {}
    return {"prompt_token_ids": group.token_ids} | images
