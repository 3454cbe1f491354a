"""The engine for asyncio programs, under vLLM's names."""

import asyncio
import contextlib
import copy
import os
import types
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

from lockstep import _core, inputs, sampling_params
from lockstep._async.gate import Gate
from lockstep._async.requests import Requests
from lockstep._async.stream import Stream
from lockstep._async.threads import Threads
from lockstep._async.updates import AsyncWeightUpdate
from lockstep._convert.adapters import AdapterConfig
from lockstep._convert.arrays import Array, NamedTensors, on_this_stream
from lockstep._convert.chats import parse_chats, prompt_text
from lockstep._engine import adapter_cache, batch, generation
from lockstep.distributed.group import ProcessGroup
from lockstep.inputs import Conversation, ParsedPrompt, PromptType
from lockstep.llm import LLM, Running, is_launched
from lockstep.lora import LoRARequest
from lockstep.outputs import RequestOutput
from lockstep.sampling_params import RequestOutputKind, SamplingParams

__all__ = ["AsyncEngineArgs", "AsyncLLM", "AsyncWeightUpdate"]

T = TypeVar("T")
Outputs = AsyncGenerator[RequestOutput, None]


class AsyncEngineArgs(types.SimpleNamespace):
    """The options of LLM, as attributes. They are checked when the engine starts."""


def _only(prompts: Sequence[ParsedPrompt]) -> ParsedPrompt:
    if len(prompts) != 1:
        raise _core.InvalidArgument(
            f"a call of AsyncLLM takes one prompt, not {len(prompts)}; make a call for each"
        )
    return prompts[0]


class AsyncLLM:
    """An LLM whose calls never block the event loop. See docs/reference/async-llm.md."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """Takes the arguments of LLM, and blocks while the engine starts."""
        if is_launched(options):
            raise _core.InvalidArgument(
                "AsyncLLM cannot run under external_launcher, where all processes make the same "
                "calls in the same order; use LLM there"
            )
        self._llm = LLM(model, **options)
        self._engine = self._llm._host.call(lambda engine: engine)
        self._max_model_len: int = self.plan()["max_model_len"]
        self._text_of = generation.token_texts(self._engine)
        self._gate = Gate(self._engine)
        self._requests = Requests(self._engine, self._gate)
        self._control_thread = Threads(1)

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    @classmethod
    async def start(cls, model: str | os.PathLike[str] | None = None, **options: Any) -> Self:
        """The constructor, on another thread. If cancelled, the start winds down over there."""
        return await Threads(1).run(lambda: cls(model, **options))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Outputs:
        """Yields the request's outputs, in the form that `sampling_params.output_kind` names.

        The request begins with the iteration, and is aborted if that is cancelled or given up.
        """
        parsed = _only(inputs.parse_prompts(prompt))
        return self._stream(parsed, sampling_params, request_id, lora_request, priority, cache_salt)

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        **template_options: Any,
    ) -> Outputs:
        """generate() for a conversation. It takes the template's options as LLM.chat() does."""
        parsed = _only(parse_chats(messages, **template_options))
        return self._stream(parsed, sampling_params, request_id, lora_request, priority, cache_salt)

    async def _stream(
        self,
        prompt: ParsedPrompt,
        given: SamplingParams | None,
        request_id: str | None,
        lora_request: LoRARequest | str | None,
        priority: int,
        cache_salt: str | None,
    ) -> Outputs:
        engine = self._engine
        params = copy.copy(generation.params_for(engine, given, [prompt])[0])
        name = uuid.uuid4().hex if request_id is None else inputs.checked_id(request_id)
        stream = Stream(engine, name, prompt, params, self._text_of)
        errors: list[Exception] = []
        fields: dict[str, Any] = {
            "priority": generation.priorities_for([priority], 1)[0],
            "cache_salt": inputs.checked_id(cache_salt or "", "cache_salt"),
            "stream": params.output_kind is not RequestOutputKind.FINAL_ONLY,
        }
        if sampling_params.to_core(params).seed is None:
            fields["seed_index"] = engine.take_seed_index()

        def make(held: contextlib.ExitStack) -> _core.Request:
            (adapter,) = held.enter_context(self._llm._adapters.serving(engine, lora_request, 1))
            stream.prompt_text = prompt_text(engine, prompt, adapter.name)
            made = generation.make_request(
                prompt, params, adapter, self._max_model_len, errors, **fields
            )
            if isinstance(made, batch.Failure):
                raise _core.InvalidArgument(made.cause)
            return made

        request = self._requests.open(name, adapter_cache.name_of(lora_request), make)
        try:
            with generation.caused_by_first_of(errors):
                is_finished = False
                while not is_finished:
                    output = await stream.output_for(await request.read())
                    is_finished = output.finished
                    yield output
        finally:
            self._requests.drop(request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends these requests with their partial output, and waits for that. Others are ignored."""
        names = [request_id] if isinstance(request_id, str) else request_id
        known = self._requests.by_name
        chosen = [known[name] for name in map(inputs.checked_id, names) if name in known]
        for request in chosen:
            self._requests.abort(request)
        for request in chosen:
            await request.ended.wait()

    async def abort_all(self) -> list[str]:
        """Aborts those that wait for the end of a pause too. Returns the ids."""
        names = list(self._requests.by_name)
        await self.abort(names)
        return names

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests.by_name)

    async def wait_for_requests_to_drain(self, drain_timeout: float | None = 300) -> None:
        """Waits until no request is left but those that a pause holds back, or TimeoutError."""
        async with asyncio.timeout(drain_timeout):
            while self._requests.has_any_not_held():
                await asyncio.sleep(0.005)

    async def _control(self, call: Callable[[], T]) -> T:
        await self._gate.begin_turn()
        try:
            return await self._control_thread.run(call)
        finally:
            self._gate.end_turn()

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """Stops computing until resume_generation(), for which new requests wait.

        `mode` is "abort", "wait" or "keep", and says what becomes of the earlier ones.
        """
        running = _core.running_requests("wait" if wait_for_inflight_requests else mode)

        def pause() -> None:
            self._engine.pause(running)
            if clear_cache:
                self._engine.reset_prefix_cache()

        await self._control(pause)

    async def resume_generation(self) -> None:
        await self._control(self._engine.resume)

    async def is_paused(self) -> bool:
        return self._gate.is_paused

    async def update_weights(
        self,
        named_tensors: NamedTensors | AsyncIterable[tuple[str, Array]],
        *,
        running: Running = "finish",
    ) -> int:
        """As in LLM. An asynchronous iterator is streamed too."""
        if not isinstance(named_tensors, AsyncIterable):
            return await self._control(
                on_this_stream(lambda: self._llm.update_weights(named_tensors, running=running))
            )
        async with self.weight_update(running=running) as update:
            async for pair in named_tensors:
                await update.put_all([pair])
            return await update.commit()

    def weight_update(self, *, running: Running = "finish") -> AsyncWeightUpdate:
        """A streamed transaction, for an `async with` block."""
        update = self._llm.weight_update(running=running)
        return AsyncWeightUpdate(update, self._gate, self._control_thread)

    async def begin_weight_update(self, *, running: Running = "finish") -> AsyncWeightUpdate:
        """The same for a caller whose buckets come in separate calls. It must commit or abandon."""
        return await self.weight_update(running=running).__aenter__()

    async def update_weights_from_disk(
        self, path: str | os.PathLike[str], *, running: Running = "finish", revision: str = "main"
    ) -> int:
        return await self._control(
            lambda: self._llm.update_weights_from_disk(path, running=running, revision=revision)
        )

    async def receive_weights(
        self, group: ProcessGroup, src: int = 0, *, running: Running = "finish"
    ) -> int:
        return await self._control(lambda: self._llm.receive_weights(group, src, running=running))

    async def weights_digest(self) -> str:
        return await self._control(self._llm.weights_digest)

    async def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, running: Running = "finish"
    ) -> int:
        return await self._control(lambda: self._llm.load_adapter(name, path, running=running))

    async def update_adapter(
        self,
        name: str,
        named_tensors: NamedTensors,
        config: AdapterConfig,
        *,
        running: Running = "finish",
    ) -> int:
        def update() -> int:
            return self._llm.update_adapter(name, named_tensors, config, running=running)

        return await self._control(on_this_stream(update))

    async def remove_adapter(self, name: str, *, running: Running = "finish") -> None:
        await self._control(lambda: self._llm.remove_adapter(name, running=running))

    async def sleep(
        self, level: int = 1, tags: Iterable[str] | None = None, *, running: Running = "finish"
    ) -> None:
        await self._control(lambda: self._llm.sleep(level, tags, running=running))

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        await self._control(lambda: self._llm.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return self._llm.is_sleeping()

    async def reset_prefix_cache(self) -> bool:
        return await self._control(self._llm.reset_prefix_cache)

    async def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return await asyncio.to_thread(self._llm.tokenize, text, add_special_tokens)

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return await asyncio.to_thread(self._llm.detokenize, token_ids, skip_special_tokens)

    async def get_tokenizer(self) -> Any:
        return await asyncio.to_thread(self._llm.get_tokenizer)

    async def check_health(self) -> None:
        """Raises EngineError if the engine has failed or was shut down."""
        self._engine.check_health()

    @property
    def errored(self) -> bool:
        """Whether check_health() would raise."""
        try:
            self._engine.check_health()
        except _core.EngineError:
            return True
        return False

    @property
    def weight_version(self) -> int:
        return self._llm.weight_version

    @property
    def model_commit(self) -> str | None:
        return self._llm.model_commit

    def get_default_sampling_params(self, chat: bool = True) -> SamplingParams:
        return self._llm.get_default_sampling_params(chat)

    def adapters(self) -> dict[str, dict[str, Any]]:
        return self._llm.adapters()

    def plan(self) -> dict[str, Any]:
        return self._llm.plan()

    def stats(self) -> dict[str, Any]:
        return self._llm.stats()

    def shutdown(self) -> None:
        """As in LLM, and so it blocks until the workers have ended."""
        self._llm.shutdown()

    async def aclose(self) -> None:
        """shutdown(), on another thread."""
        await Threads(1).run(self.shutdown)
