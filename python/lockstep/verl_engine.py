"""An engine whose tensor-parallel ranks are a trainer's own. See docs/reference/verl-engine.md."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from torch.distributed.device_mesh import DeviceMesh

from lockstep import _core
from lockstep._convert.adapters import AdapterConfig, checked_name, checked_path
from lockstep._convert.arrays import NamedTensors
from lockstep._verl import generation
from lockstep._verl.options import timeout_of, verl_options
from lockstep._verl.peers import Peers
from lockstep._verl.processors import Processor
from lockstep._verl.updates import Updater


def _ranks_of(mesh: DeviceMesh) -> list[int]:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise _core.InvalidArgument(
            f'device_mesh_cpu must be a 1-D DeviceMesh, such as mesh["tp"], not {mesh!r}'
        )
    ranks: list[int] = mesh.mesh.tolist()
    if mesh.get_coordinate() is None:
        raise _core.InvalidArgument(f"this process is not among the mesh's ranks, {ranks}")
    return ranks


def _start_engine(peers: Peers, nnodes: int, keywords: Mapping[str, Any]) -> _core.Engine:
    options = _core.EngineOptions()

    def prepare() -> float | None:
        nonlocal options
        options = verl_options(keywords, peers.ranks, nnodes)
        return options.gpu_memory_utilization

    # A rank's share of its host's memory depends on how many engines that host has.
    shares = [share for share in peers.agree("VerlEngine", prepare) if share is not None]
    options.gpu_memory_utilization = min(shares, default=None)
    if len(peers.ranks) > 1:
        meeting = peers.meeting
        options.rendezvous = _core.Rendezvous(
            meeting.host, meeting.port, peers.index, len(peers.ranks), "engine", meeting.secret
        )
    return _core.Engine(options)


def _close(engine: _core.Engine, updater: Updater, peers: Peers) -> None:
    engine.shutdown()
    updater.close()
    peers.close()


class VerlEngine:
    """SGLang's class of this name. Every rank of the mesh makes the same calls, on one thread.

    What fails on one rank is raised on all of them.
    """

    def __init__(self, device_mesh_cpu: DeviceMesh, nnodes: int = 1, **engine_options: Any) -> None:
        """The 1-D mesh is the tensor-parallel group. Options have our names or SGLang's."""
        timeout = timeout_of(engine_options)
        self._peers = Peers(_ranks_of(device_mesh_cpu), timeout)
        try:
            self._engine = _start_engine(self._peers, nnodes, engine_options)
        except BaseException:
            self._peers.close()
            raise
        self._updater = Updater(self._engine, self._peers, timeout)
        self._finalizer = weakref.finalize(self, _close, self._engine, self._updater, self._peers)

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        image_data: object = None,
        return_logprob: bool | Sequence[bool] | None = False,
        logprob_start_len: int | Sequence[int | None] | None = None,
        top_logprobs_num: int | Sequence[int | None] | None = None,
        token_ids_logprob: Sequence[int] | Sequence[Sequence[int] | None] | None = None,
        lora_path: str | Sequence[str | None] | None = None,
        custom_logit_processor: Processor | str | Sequence[Processor | str | None] | None = None,
        *,
        return_routed_experts: bool | Sequence[bool] = False,
        return_sampling_mask: bool | Sequence[bool] = False,
        return_errors: bool = False,
    ) -> Any:
        """A dict for one sample of one prompt; otherwise a list of them, by prompt and then sample.

        The arguments are those of the mesh's first rank, and every rank gets the result. In a
        batch, a list has one item per prompt and any other value applies to all. With
        `return_errors`, a prompt that the engine refuses gets aborted replies and the others go on.
        """
        run = functools.partial(
            generation.generate,
            self._engine,
            return_errors,
            prompt=prompt,
            input_ids=input_ids,
            sampling_params=sampling_params,
            image_data=image_data,
            return_logprob=return_logprob,
            logprob_start_len=logprob_start_len,
            top_logprobs_num=top_logprobs_num,
            token_ids_logprob=token_ids_logprob,
            lora_path=lora_path,
            custom_logit_processor=custom_logit_processor,
            return_routed_experts=return_routed_experts,
            return_sampling_mask=return_sampling_mask,
        )
        self._live_peers().agree("generate")
        return generation.with_tuples(self._peers.outcomes.from_first(run))

    def update_weights_from_tensor(
        self,
        named_tensors: NamedTensors,
        load_format: str | None = None,
    ) -> int:
        """Replaces the weights with tensors, DTensors or ShardedTensors. Returns the new version.

        A dict or list is checked before the first write; any other iterable is streamed. If the
        tensors' mesh is wider than the engine's, all of its ranks make this call on their engines.
        """
        self._live_peers()
        return self._updater.update(named_tensors, load_format)

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str]) -> int:
        """Adds or replaces an adapter, from a PEFT folder or a hub name. Returns its version."""
        name, path = self._agree_on(
            "load_lora_adapter",
            "arguments",
            lambda: (checked_name(lora_name), checked_path(lora_path)),
        )
        return self._engine.load_adapter(name, path)

    def load_lora_adapter_from_tensors(
        self,
        lora_name: str,
        tensors: NamedTensors,
        config_dict: AdapterConfig,
    ) -> int:
        """Like load_lora_adapter(), from tensors that may be sharded, and PEFT's config.

        All is checked first, so after an error the old version goes on serving.
        """
        self._live_peers()
        return self._updater.update_adapter(lora_name, tensors, config_dict)

    def unload_lora_adapter(self, lora_name: str) -> None:
        name = self._agree_on("unload_lora_adapter", "names", lambda: checked_name(lora_name))
        self._engine.remove_adapter(name)

    def adapters(self) -> dict[str, dict[str, Any]]:
        """As LLM.adapters(). Any rank may call it alone."""
        return self._engine.adapters()

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Frees "weights", "kv_cache" or both. Released weights must all be sent again."""
        weights, kv_cache = self._agree_on_tags("release_memory_occupation", tags)
        self._engine.sleep(2, weights, kv_cache)

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        weights, kv_cache = self._agree_on_tags("resume_memory_occupation", tags)
        self._engine.wake_up(weights, kv_cache)

    def weights_digest(self) -> str:
        """Equals `lockstep.digest` of the whole tensors and the adapters, in the engine's dtype."""
        self._live_peers().agree("weights_digest")
        return self._engine.weights_digest()

    @property
    def weight_version(self) -> int:
        """It is 0 at the start, and rises by one with each update. Any rank may read it alone."""
        return self._engine.weight_version()

    def shutdown(self) -> None:
        """Waits for no other rank, and may be repeated."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _live_peers(self) -> Peers:
        if not self._finalizer.alive:
            raise _core.EngineError("the engine was shut down")
        return self._peers

    def _agree_on_tags(self, call: str, tags: Iterable[str] | None) -> Any:
        return self._agree_on(call, "tags", lambda: _core.memory_tags(tags))

    def _agree_on(self, call: str, what: str, prepare: Callable[[], Any]) -> Any:
        """What `prepare` gives, which must be the same on every rank."""
        chosen = self._live_peers().agree(call, prepare)
        if any(other != chosen[0] for other in chosen):
            raise _core.InvalidArgument(f"the ranks give different {what} to {call}")
        return chosen[0]
