"""The engine for offline generation, under vLLM's names."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from lockstep import _core, inputs, weights
from lockstep._convert.adapters import AdapterConfig, checked_name, checked_path, config_json
from lockstep._convert.arrays import NamedTensors, each_tensor
from lockstep._convert.chats import parse_chats
from lockstep._convert.options import engine_options
from lockstep._engine import generation, launch
from lockstep._engine.adapter_cache import AdapterCache, LoRARequests
from lockstep._engine.hosts import start_host
from lockstep._engine.tokenizer import load_tokenizer
from lockstep.distributed.group import ProcessGroup, core_group
from lockstep.inputs import Conversation, PromptType
from lockstep.outputs import RequestOutput
from lockstep.sampling_params import SamplingParams, defaults_of
from lockstep.weights import WeightUpdate

Running = Literal["finish", "abort", "keep"]
"""What becomes of requests that other threads have running: the call waits for them, they end with
their partial output, or they go on afterwards."""


def is_launched(keywords: Mapping[str, Any]) -> bool:
    backend = keywords.get("distributed_executor_backend")
    return backend == "external_launcher" or bool(keywords.get("external_launcher"))


def _engine_options(keywords: dict[str, Any]) -> _core.EngineOptions:
    if keywords.get("distributed_executor_backend") == "external_launcher":
        keywords |= {"distributed_executor_backend": None, "external_launcher": True}
    keywords |= launch.data_parallel_options(keywords.get("data_parallel_size"))
    return engine_options(**keywords)


class LLM:
    """A model on one or more ranks, which any thread may call. See docs/reference/python.md."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """`model` is a folder or a hub name. The options are the long flags, with underscores."""
        self._adapters = AdapterCache(options.pop("max_cpu_loras", None))
        resolved = _engine_options({"model": model, **options})
        self._replaces_template = bool(resolved.chat_template)
        self._host = start_host(resolved)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: generation.Params = None,
        use_tqdm: generation.UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        priority: Iterable[int] | None = None,
        return_errors: bool = False,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Any exception, Ctrl-C too, aborts them all.

        With `return_errors`, a request that fails has its cause in `error`, and the others go on.
        """
        return self._generate(
            lambda: inputs.parse_prompts(prompts),
            sampling_params,
            use_tqdm,
            lora_request,
            priority,
            return_errors,
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: generation.Params = None,
        use_tqdm: generation.UseTqdm = True,
        *,
        lora_request: LoRARequests = None,
        priority: Iterable[int] | None = None,
        return_errors: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str = False,
        required_prefix_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """generate() for one conversation or several, through the chat template."""

        def parse() -> list[inputs.ParsedPrompt]:
            return parse_chats(
                messages,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                required_prefix_token_ids=required_prefix_token_ids,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                chat_template_kwargs=chat_template_kwargs,
            )

        return self._generate(
            parse, sampling_params, use_tqdm, lora_request, priority, return_errors
        )

    def _generate(
        self,
        parse: Callable[[], list[inputs.ParsedPrompt]],
        params: generation.Params,
        use_tqdm: generation.UseTqdm,
        lora_request: LoRARequests,
        priority: Iterable[int] | None,
        return_errors: bool,
    ) -> list[RequestOutput]:
        def run(engine: _core.Engine) -> list[RequestOutput]:
            prompts = parse()
            with self._adapters.serving(engine, lora_request, len(prompts)) as loras:
                return generation.generate(
                    engine, prompts, params, loras, priority, use_tqdm, return_errors
                )

        return self._host.call(run)

    def get_default_sampling_params(self, chat: bool = True) -> SamplingParams:
        """What chat(), or else generate(), samples with if it is given no SamplingParams."""
        return self._host.call(lambda engine: defaults_of(engine, chat))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._host.call(lambda engine: engine.tokenize(text, add_special_tokens))

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._host.call(lambda engine: engine.detokenize(token_ids, skip_special_tokens))

    def get_tokenizer(self) -> Any:
        """A tokenizer of transformers that gives the same ids as tokenize()."""
        self.tokenize("")  # It says why, if there is no tokenizer.
        info = self._host.call(_core.Engine.tokenizer_info)
        return load_tokenizer(self.plan()["tokenizer_path"], info, self._replaces_template)

    def update_weights(self, named_tensors: NamedTensors, *, running: Running = "finish") -> int:
        """Replaces the weights in one transaction, and returns their new version.

        A dict or list is checked whole before the first write, so after an error the old version
        goes on serving. An iterator is streamed, as in weight_update().
        """
        return self._host.call(
            lambda engine: weights.update(self._host, engine, named_tensors, running)
        )

    def weight_update(self, *, running: Running = "finish") -> WeightUpdate:
        """A streamed transaction: `with llm.weight_update() as update: update.put(name, tensor)`.

        If it fails after a write, the engine refuses requests until all tensors have come again.
        """
        return WeightUpdate(self._host, running)

    def update_weights_from_disk(
        self, path: str | os.PathLike[str], *, running: Running = "finish", revision: str = "main"
    ) -> int:
        """Takes the weights of a checkpoint in a folder or on the hub, after checking all of it."""
        with self._host.checking():
            model, choice = os.fspath(path), _core.running_requests(running)
            if not isinstance(revision, str):
                raise _core.InvalidArgument(f"revision cannot be {revision!r}")
        return self._host.call(
            lambda engine: engine.update_weights_from_disk(model, choice, revision)
        )

    @property
    def model_commit(self) -> str | None:
        """The hub commit of the weights that are being served, if they came from the hub."""
        return self._host.call(_core.Engine.model_commit) or None

    def receive_weights(
        self, group: ProcessGroup, src: int = 0, *, running: Running = "finish"
    ) -> int:
        """Takes the weights that member `src` gives to send_weights(). CommError if it dies."""
        with self._host.checking():
            choice = _core.running_requests(running)
        return self._host.call(
            lambda engine: engine.receive_weights(core_group(group), src, choice)
        )

    @property
    def weight_version(self) -> int:
        """It is 0 at the start, and rises by one with each update."""
        return self._host.call(_core.Engine.weight_version)

    def weights_digest(self) -> str:
        """Equals digest() of the tensors and adapters that it serves, on every layout."""
        return self._host.call(_core.Engine.weights_digest)

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, running: Running = "finish"
    ) -> int:
        """Adds or replaces a LoRA adapter, from a PEFT folder or a hub name. Returns its version.

        After an error the old version goes on serving. In this call and the next two, `running`
        concerns only the requests that use the adapter.
        """
        with self._host.checking():
            name, source = checked_name(name), checked_path(path)
            choice = _core.running_requests(running)
        return self._host.call(lambda engine: engine.load_adapter(name, source, choice))

    def update_adapter(
        self,
        name: str,
        named_tensors: NamedTensors,
        config: AdapterConfig,
        *,
        running: Running = "finish",
    ) -> int:
        """Like load_adapter(), from tensors such as a PEFT model's state dict, and its config."""

        def update(engine: _core.Engine) -> int:
            with self._host.checking():
                arguments = checked_name(name), config_json(config)
                tensors = list(each_tensor(named_tensors))
                choice = _core.running_requests(running)
            return engine.update_adapter(*arguments, tensors, choice)

        return self._host.call(update)

    def remove_adapter(self, name: str, *, running: Running = "finish") -> None:
        with self._host.checking():
            name, choice = checked_name(name), _core.running_requests(running)
        self._host.call(lambda engine: engine.remove_adapter(name, choice))

    def adapters(self) -> dict[str, dict[str, Any]]:
        """Maps each adapter's name to its version, source, max_rank and parameters."""
        return self._host.call(_core.Engine.adapters)

    def sleep(
        self, level: int = 1, tags: Iterable[str] | None = None, *, running: Running = "finish"
    ) -> None:
        """Frees the KV cache, scratch memory and device groups. Level 2 also discards weights."""
        with self._host.checking():
            depth, parts = _core.sleep_level(level), _core.memory_tags(tags)
            choice = _core.running_requests(running)
        self._host.call(lambda engine: engine.sleep(depth, *parts, choice))

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """The tags are "weights" and "kv_cache"; by default both."""
        with self._host.checking():
            parts = _core.memory_tags(tags)
        self._host.call(lambda engine: engine.wake_up(*parts))

    def is_sleeping(self) -> bool:
        return self._host.call(_core.Engine.is_sleeping)

    def reset_prefix_cache(self) -> bool:
        """Returns True, since unlike vLLM's it also works with requests running."""
        self._host.call(_core.Engine.reset_prefix_cache)
        return True

    def plan(self) -> dict[str, Any]:
        """The options with every default resolved, and each rank's memory."""
        return self._host.call(_core.Engine.plan)

    def stats(self) -> dict[str, Any]:
        """Counters since the start, such as steps, generated_tokens and cached_tokens."""
        return self._host.call(_core.Engine.stats)

    def shutdown(self) -> None:
        """Aborts what is running and ends the workers. It may be repeated."""
        self._host.shutdown()
