"""TRL's two clients of a vLLM server, for `lockstep serve`."""

import contextlib
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit
from warnings import warn

import torch
from accelerate import PartialState
from trl.generation import vllm_client, weight_transfer

from lockstep._core import InvalidArgument, NotServing
from lockstep._transfer.sender import Pair, Sender
from lockstep._trl.groups import Group, Sample, first_seed
from lockstep.client import Client

_PROCESSED = "processed_logprobs"
# Enough to keep many replicas busy, within a server's queue and a process's open files.
_SAMPLES_IN_FLIGHT, _MOST_CONNECTIONS = 8192, 512


def warn_if_unlike(trainers_dtype: str, engines_dtype: str) -> None:
    if trainers_dtype != engines_dtype:
        warn(
            f"the trainer computes in {trainers_dtype} and the engine in {engines_dtype}, which "
            "widens the gap between their log-probabilities; change bf16 or the engine's dtype",
            stacklevel=1,
        )


def _describe(url: str) -> dict[str, Any]:
    info: dict[str, Any] = Client(url)._call("GET", "/server_info?config_format=json")
    if "lockstep_version" not in info:
        raise InvalidArgument(f"{url} is not a Lockstep server; for vLLM, do not call enable()")
    return info


def _connect(url: str, device: torch.device | str | int, port: int = 0) -> Sender:
    if _describe(url)["vllm_config"]["weight_transfer_config"] is None:
        raise InvalidArgument(f"the server at {url} takes no weights; give it --enable-control")
    return Sender(url, device, port)


class ServerClient(vllm_client.VLLMClient):
    """It asks in each request for what vLLM must be started with, so a server needs no flags."""

    def check_server(self, total_timeout: float = 0.0, retry_interval: float = 2.0) -> None:
        # TRL's default host means this one, and a server without a key wants it named as loopback.
        if urlsplit(self.base_url).hostname == "0.0.0.0":
            self.base_url: str = self.base_url.replace("0.0.0.0", "127.0.0.1", 1)
        self.server = Client(self.base_url, timeout=None)
        self.server.wait_until_ready(total_timeout)
        self._sent_version: int | None = None

    def _get(self, url: str, **kwargs: Any) -> Any:
        return self.server._call("GET", url.removeprefix(self.base_url))

    def _post(self, url: str, **kwargs: Any) -> Any:
        return self.server._post(url.removeprefix(self.base_url), **kwargs.get("json", {}))

    def get_server_info(self) -> dict[str, Any]:
        config: dict[str, Any] = _describe(self.base_url)["vllm_config"]
        config["model_config"] |= {"logprobs_mode": _PROCESSED, "return_sampling_mask": True}
        return config

    def reset_prefix_cache(self) -> None:
        self.server.reset_prefix_cache()

    def sample(
        self, groups: Sequence[Group], settings: dict[str, Any], adapter: str | None = None
    ) -> list[Sample]:
        """A request for each group, since only that gives each a seed of its own."""
        largest = max((group.n for group in groups), default=1)
        pool = ThreadPoolExecutor(min(_MOST_CONNECTIONS, max(1, _SAMPLES_IN_FLIGHT // largest)))
        try:
            replies = pool.map(functools.partial(self._sample_group, settings, adapter), groups)
            return [sample for samples in replies for sample in samples]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _sample_group(
        self, settings: dict[str, Any], adapter: str | None, group: Group
    ) -> list[Sample]:
        own = {"n": group.n, "seed": group.seed, "logprobs_mode": _PROCESSED}
        choices = self.server._post(
            "/inference/v1/generate",
            model=adapter,
            token_ids=group.token_ids,
            images=[vllm_client.pil_to_base64(image) for image in group.images],  # type: ignore[no-untyped-call]
            sampling_params=settings | own,
        )["choices"]
        return [self._read(choice) for choice in choices]

    def _read(self, choice: dict[str, Any]) -> Sample:
        if choice["finish_reason"] == "abort":
            raise NotServing("the server has aborted a rollout, which cannot be trained on")
        if self._sent_version not in (None, choice["weight_version"]):
            raise NotServing(
                f"the server has sampled from its weights' version {choice['weight_version']}, but "
                f"this trainer sent {self._sent_version}; it was restarted, or has another trainer"
            )
        logprobs, ids = vllm_client.parse_generate_logprobs([choice["logprobs"]])
        [scores], [scored] = logprobs or [None], ids or [None]
        return Sample(choice["token_ids"], scores, scored, choice["sampling_mask"])

    # What a rollout_func may call. An image's "features" are the image itself.

    def image_features(self, images: list[Any], max_concurrent_requests: int = 0) -> list[Any]:
        return images

    def generate(self, prompts: Any, features: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().generate(prompts, features or [None] * len(prompts), *args, **kwargs)

    def _generate_from_token_ids(
        self,
        prompts: list[Any],
        features: Any,
        sampling_params: dict[str, Any],
        return_sampling_mask: bool,
        max_concurrent_requests: int = 0,
    ) -> dict[str, Any]:
        n, seed = sampling_params["n"], first_seed(sampling_params.get("seed"), process=0)
        ids = [self._tokenize(prompt) for prompt in prompts]
        groups = [Group(ids[i], features[i] or [], seed + i * n, n) for i in range(len(ids))]
        settings = sampling_params | {"return_sampling_mask": return_sampling_mask}
        samples = self.sample(groups, settings)
        has_scores = settings["logprobs"] is not None
        return {
            "prompt_ids": ids,
            "completion_ids": [one.token_ids for one in samples],
            "logprobs": [one.logprobs for one in samples] if has_scores else None,
            "logprob_token_ids": [one.logprob_token_ids for one in samples] if has_scores else None,
            "sampling_mask": [one.sampling_mask for one in samples]
            if return_sampling_mask
            else None,
        }

    def _tokenize(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            return list(self.server._post("/tokenize", prompt=prompt)["tokens"])
        return list(prompt)

    def chat(self, *args: Any, **kwargs: Any) -> Any:
        """The chat route has only the server's own kind of log-probabilities."""
        reply = super().chat(*args, **kwargs)
        mode = _describe(self.base_url)["vllm_config"]["model_config"]["logprobs_mode"]
        if reply["logprobs"] is not None and mode != _PROCESSED:
            raise InvalidArgument(
                f"chat() needs logprobs=None, or a server with --logprobs-mode {_PROCESSED}"
            )
        return reply

    def init_communicator(self, device: torch.device | str | int = 0) -> None:
        self.communicator: Any = _connect(self.base_url, device, self.group_port)
        weakref.finalize(self, self.communicator.close)  # The next trainer may want that port.

    @contextlib.contextmanager
    def weight_update(self) -> Iterator[None]:
        """TRL's own would commit an update that an exception has cut short."""
        is_outermost, self._updating_weights = not self._updating_weights, True
        try:
            with self.communicator.update():
                yield
        finally:
            self._updating_weights: bool = not is_outermost
        if is_outermost:
            self._sent_version = self.server.weight_version

    def update_named_params(self, metadata: Any, named_params: Iterable[Pair]) -> None:
        with self.weight_update():
            self.communicator.send(metadata, named_params)

    def send(self, named_tensors: Iterable[Pair]) -> None:
        """One transaction, in one pass over the tensors."""
        described, sent = itertools.tee(named_tensors)
        metadata = ((name, _dtype_of(tensor), tensor.shape) for name, tensor in described)
        self.update_named_params(metadata, sent)

    def close_communicator(self) -> None:
        if self.communicator is not None:
            self.communicator.close()
            self.communicator = None


def _dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class TransferClient(weight_transfer.WeightTransferClient):
    """AsyncGRPOTrainer's. Its rollouts come from another process, by TRL's own requests."""

    model_update_group: Any

    def init_weight_transfer(self) -> None:
        self.vllm.wait_for_server_ready()
        self.model_update_group = _connect(self.vllm.server_url, PartialState().device)
        [(usual, _)] = Counter(self._weight_update_info["dtype_names"]).most_common(1)
        warn_if_unlike(self.compute_dtype or usual, _describe(self.vllm.server_url)["dtype"])

    def send_weights(self, iterator: Iterable[Pair]) -> None:
        columns = (self._weight_update_info[key] for key in ("names", "dtype_names", "shapes"))
        self.model_update_group.send(list(zip(*columns, strict=True)), iterator)

    def destroy(self) -> None:
        if self.model_update_group is not None:
            self.model_update_group.close()
            self.model_update_group = None
