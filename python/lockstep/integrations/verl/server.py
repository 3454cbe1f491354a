"""The Ray actor that holds a replica's engine, with the calls that verl makes."""

import dataclasses
import os
import secrets
import threading
from typing import Any

import ray
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tokenizer import normalize_token_ids
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import RolloutMode, TokenOutput

from lockstep import AsyncLLM, NotServing, SamplingParams, TokensPrompt, _core
from lockstep._ray.placement import Seat, seated
from lockstep.integrations.verl import options, requests, seeds
from lockstep.integrations.verl.buckets import Bucket
from lockstep.integrations.verl.gate import Gate
from lockstep.integrations.verl.updates import ADAPTER, Updates, discard_weights


@dataclasses.dataclass
class Role:
    """What a replica is for, and where it stands among the others."""

    mode: RolloutMode
    rank: int
    seats: list[Seat]
    ranks_on_host: int
    counter: Any
    """The policy's RequestCounter. A reward model or a teacher has none, and gets no updates."""


class LockstepServer:
    def __init__(self, config: Any, model_config: Any, role: Role) -> None:
        self._config, self._role = config, role
        self._model_config = omega_conf_to_dataclass(model_config, dataclass_type=HFModelConfig)
        self._banned = requests.banned_tokens(self._model_config)
        self._adapter = ADAPTER if options.trains_adapter(self._model_config) else None
        self._is_unchecked = False

    async def launch(self) -> None:
        waits_for_weights = self._role.counter is not None and options.is_dummy(self._config)
        keywords = options.engine_options(
            self._config,
            self._model_config,
            is_standalone=self._role.mode == RolloutMode.STANDALONE,
            ranks_on_host=self._role.ranks_on_host,
        )
        keywords["load_format"] = "dummy" if waits_for_weights else "auto"
        if len({seat.node_id for seat in self._role.seats}) > 1:
            keywords["distributed_executor_backend"] = "ray"
        with seated(self._role.seats):
            self._engine = AsyncLLM(**keywords, seed_stream=self._role.rank)
        self._gate = Gate(self._engine)
        timeout = keywords.get("timeout", _core.EngineOptions().timeout)
        self._updates = Updates(self._engine, self._gate, timeout)
        if waits_for_weights:
            await discard_weights(self._engine)
            await self._engine.wake_up()

    async def serve_http(self) -> str:
        """Opens the routes of `lockstep serve` on this node, and returns their address."""
        host = ray.util.get_node_ip_address().strip("[]")
        # verl sends no key, so the cluster's nodes need none.
        nodes = [node["NodeManagerAddress"].strip("[]") for node in ray.nodes() if node["Alive"]]
        key = os.getenv("LOCKSTEP_API_KEY") or secrets.token_hex()
        http = _core.HttpServer(host, self._model_config.path, key, nodes)
        threading.Thread(target=http.serve, args=(self._engine._engine,), daemon=True).start()
        return http.address

    async def generate(
        self,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        request_id: str,
        image_data: list[Any] | None = None,
        priority: int = 0,
        session_id: str | None = None,
        **other_media: object,
    ) -> TokenOutput:
        """`request_id` need not be unique: with full_determinism, all may be the same."""
        ids, images = normalize_token_ids(prompt_ids), image_data or []
        requests.check_media(self._config, images, **other_media)
        params = requests.sampling_params(sampling_params, self._config, len(ids), self._banned)
        if params.temperature > 0 and self._role.counter is not None:
            request = seeds.describe_request(ids, sampling_params, images, request_id)
            params.seed = await seeds.next_seed(
                self._role.counter, self._config.seed, self._updates.step, request
            )
        if not await self._gate.admits():
            return requests.aborted(self._updates.step)
        prompt = TokensPrompt(prompt_token_ids=ids, multi_modal_data={"image": images})
        return await self._run(prompt, params, priority)

    async def _run(
        self, prompt: TokensPrompt, params: SamplingParams, priority: int
    ) -> TokenOutput:
        step = self._updates.step  # An update waits for this request.
        priority = int(priority) if options.uses_priority(self._config) else 0
        outputs = self._engine.generate(
            prompt, params, lora_request=self._adapter, priority=priority
        )
        (output,) = [output async for output in outputs]
        return requests.token_output(output, params, step)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Later requests wait for the resume, or with `reject_request` end at once as aborted."""
        self._gate.pause(reject_request)
        await self._engine.abort_all()

    async def resume_generation(self) -> None:
        self._gate.resume()

    async def wait_for_requests_to_drain(self) -> None:
        await self._engine.wait_for_requests_to_drain()

    async def sleep(self) -> None:
        if self._config.free_cache_engine and self._role.mode != RolloutMode.STANDALONE:
            # Only a trainer of the whole model sends the weights again.
            gets_weights = self._role.mode == RolloutMode.HYBRID and self._adapter is None
            await self._engine.sleep(level=2 if gets_weights else 1)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self._engine.wake_up(tags)
        await self._check_update()

    async def release_kv_cache(self) -> None:
        if self._config.free_cache_engine and self._role.mode != RolloutMode.COLOCATED:
            await self._engine.sleep(tags=["kv_cache"])

    async def resume_kv_cache(self) -> None:
        if self._role.mode != RolloutMode.COLOCATED:
            await self.wake_up(["kv_cache"])

    async def clear_kv_cache(self) -> None:
        await self._engine.reset_prefix_cache()

    async def begin_update(self, sender: int, adapter_config: str | None) -> tuple[int, bool]:
        """Returns the update's ticket, and whether its buckets should lie on the sender's GPU."""
        on_gpu = self._engine.plan()["platform"] in ("cuda", "torch:cuda")
        ticket = await self._updates.begin(sender, adapter_config)
        return ticket, on_gpu and adapter_config is None

    async def put_bucket(self, ticket: int, bucket: Bucket) -> None:
        await self._updates.put(ticket, bucket)

    async def commit_update(self, ticket: int, global_steps: int | None) -> None:
        await self._updates.commit(ticket, global_steps)
        self._is_unchecked = True
        await self._check_update()

    async def abandon_update(self, ticket: int, cause: str) -> None:
        await self._updates.abandon(ticket, cause)

    async def _check_update(self) -> None:
        """Tells the trainer of skipped tensors. Its agent loops would only log their errors."""
        if self._is_unchecked and not await self._engine.is_sleeping():
            self._is_unchecked = False
            try:
                self._engine._engine.check_serving()
            except NotServing as error:
                self._gate.end_update(failure=str(error))
                raise

    async def set_global_steps(self, global_steps: int) -> None:
        self._updates.step = global_steps

    async def weights_digest(self) -> str:
        return await self._engine.weights_digest()

    async def stats(self) -> dict[str, Any]:
        return self._engine.stats()

    async def get_rollout_config(self) -> Any:
        """For routers."""
        return self._config

    async def start_profile(self, **settings: object) -> None:
        """verl calls this on every replica. torch's profiler cannot see our ops."""

    async def stop_profile(self) -> None:
        pass
