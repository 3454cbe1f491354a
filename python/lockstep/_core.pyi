"""The C++ API, almost one to one; include/lockstep/ documents it.

Every call that waits releases the GIL and can be interrupted by Ctrl-C. Reading a list field makes
a copy, so assign to it instead of appending.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

__version__: str

class Error(RuntimeError): ...
class InvalidArgument(Error, ValueError): ...
class ModelError(Error): ...
class CommError(Error): ...
class NotServing(Error): ...
class EngineError(Error): ...

# Tensors

@final
class Tensor:
    """A strided view of memory that keeps its owner alive. See _convert/arrays.py."""

    def __init__(self, array: object, dtype: str | None = None) -> None: ...
    @staticmethod
    def on_device(
        owner: object,
        address: int,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int],
        device: tuple[int, int],
    ) -> Tensor:
        """`device` is DLPack's type, and the index."""

    @staticmethod
    def empty(dtype: str, shape: Sequence[int]) -> Tensor: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    def export(self, dtype: str | None = None) -> Any:
        """The same memory, writable, for DLPack and the buffer protocol."""

@final
class NamedTensor:
    def __init__(
        self,
        name: str,
        values: Tensor,
        shard: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> None:
        """`shard` is the whole tensor's shape, and the offset of `values` in it."""

def digest(
    tensors: Sequence[NamedTensor],
    dtype: str,
    quantization: Quantization,
    adapters: dict[str, tuple[str, list[NamedTensor]]],
) -> str: ...

# Groups

class ReduceOp(enum.Enum):
    SUM = 0
    MIN = 1
    MAX = 2
    PRODUCT = 3

@final
class StoreServer:
    def __init__(self, host: str = "127.0.0.1", port: int = 0, secret: str = "") -> None: ...
    @property
    def port(self) -> int: ...
    def close(self) -> None: ...

@final
class WorldOptions:
    def __init__(self) -> None: ...
    host: str
    port: int
    rank: int
    size: int
    timeout: float
    prefix: str
    secret: str
    serve_store: bool

@final
class Launch:
    @property
    def launcher(self) -> str: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    @property
    def tells_local_size(self) -> bool: ...
    @property
    def world(self) -> WorldOptions: ...

def read_launch_environment() -> Launch: ...

@final
class World:
    def __init__(self, options: WorldOptions) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def local_ranks(self) -> list[int]: ...
    def device_index(self) -> int: ...
    def describe(self, rank: int) -> str: ...
    def communicator_count(self) -> int: ...
    def fail(self, cause: str) -> None: ...
    def failure(self) -> str | None: ...
    def close(self) -> None: ...

@final
class GroupOptions:
    def __init__(
        self,
        backend: str = "auto",
        backend_options: Mapping[str, str] = ...,
        platform: str = "cpu",
        device: int | None = None,
    ) -> None: ...

@final
class Group:
    def __init__(
        self, world: World, ranks: Sequence[int], name: str, options: GroupOptions
    ) -> None: ...
    @staticmethod
    def stateless(world: WorldOptions, options: GroupOptions) -> Group: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def ranks(self) -> list[int]: ...
    @property
    def name(self) -> str: ...
    @property
    def backend(self) -> str: ...
    def all_reduce(self, input: Tensor, op: ReduceOp) -> Tensor: ...
    def all_gather(self, input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor: ...
    def gather(self, input: Tensor, dst: int, dim: int, sizes: Sequence[int]) -> Tensor | None: ...
    def reduce_scatter(
        self, input: Tensor, dim: int, op: ReduceOp, sizes: Sequence[int]
    ) -> Tensor: ...
    def all_to_all(
        self,
        input: Tensor,
        scatter_dim: int,
        gather_dim: int,
        scatter_sizes: Sequence[int],
        gather_sizes: Sequence[int],
    ) -> Tensor: ...
    def broadcast(self, tensor: Tensor, src: int = 0) -> None: ...
    def barrier(self) -> None: ...
    def send(self, tensor: Tensor, dst: int) -> None: ...
    def recv(self, tensor: Tensor, src: int) -> None: ...
    def broadcast_bytes(self, data: bytes, src: int = 0) -> bytes: ...
    def all_gather_bytes(self, data: bytes) -> list[bytes]: ...
    def gather_bytes(self, data: bytes, dst: int = 0) -> list[bytes]: ...
    def send_bytes(self, data: bytes, dst: int) -> None: ...
    def recv_bytes(self, src: int) -> bytes: ...
    def broadcast_tensors(
        self, tensors: Mapping[str, Tensor], src: int = 0
    ) -> dict[str, Tensor]: ...
    def gather_tensors(
        self, tensors: Mapping[str, Tensor], dst: int = 0
    ) -> list[dict[str, Tensor]]: ...
    def send_tensors(self, tensors: Mapping[str, Tensor], dst: int) -> None: ...
    def recv_tensors(self, src: int) -> dict[str, Tensor]: ...
    def recent_calls(self) -> str: ...
    def close(self) -> None: ...

@final
class MessageQueue:
    def __init__(
        self,
        world: World,
        writer: int,
        readers: Sequence[int],
        name: str,
        slots: int = 6,
        slot_bytes: int = 4194304,
    ) -> None: ...
    def write(self, message: bytes) -> None: ...
    def read(self) -> bytes | None: ...
    def close(self) -> None: ...

@final
class Coordinator:
    def __init__(
        self,
        world: World,
        group_ranks: Sequence[Sequence[int]],
        name: str,
        local_rank: int,
        device: GroupOptions,
        use_device_communicator: bool,
        use_message_queue: bool,
    ) -> None: ...
    @property
    def unique_name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def rank_in_group(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def ranks(self) -> list[int]: ...
    @property
    def first_rank(self) -> int: ...
    @property
    def last_rank(self) -> int: ...
    @property
    def next_rank(self) -> int: ...
    @property
    def previous_rank(self) -> int: ...
    def host_group(self) -> Group: ...
    def device_group(self) -> Group: ...
    def queue(self) -> MessageQueue: ...
    def check_device_calls(self) -> None: ...
    def suspend(self) -> bool: ...
    def resume(self) -> bool: ...
    def close(self) -> None: ...

@final
class Mesh:
    def __init__(self, dp: int, tp: int, etp: int = 1) -> None: ...
    @property
    def size(self) -> int: ...
    def tp_groups(self) -> list[list[int]]: ...
    def dp_groups(self) -> list[list[int]]: ...
    def etp_groups(self) -> list[list[int]]: ...
    def ep_groups(self) -> list[list[int]]: ...

# Requests

@final
class SamplingParams:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        """Reads and checks them as the server does."""

    @property
    def n(self) -> int: ...

@final
class Chat:
    def __init__(
        self,
        messages_json: str,
        variables_json: str = "",
        add_generation_prompt: bool = True,
        chat_template: str = "",
    ) -> None: ...

@final
class LogitsRow:
    @property
    def prompt(self) -> list[int]: ...
    @property
    def output(self) -> list[int]: ...
    @property
    def argument(self) -> Any: ...

@final
class LogitsProcessor:
    def __init__(self, function: Callable[[Tensor, list[LogitsRow]], object]) -> None:
        """`function` changes float32 logits [rows, vocabulary] in place, on the engine's thread.

        If it raises, the requests of that call fail with "TypeName: text" in their error.
        """

def ban_tokens(tokens: Sequence[int]) -> LogitsProcessor: ...
def limit_thinking(tokens: int, start: int, end: int, newline: int) -> LogitsProcessor: ...

MAX_IMAGE_PIXELS: int

@final
class Image:
    @staticmethod
    def of_reference(text: bytes) -> Image: ...
    @staticmethod
    def of_file(file: bytes) -> Image: ...
    @staticmethod
    def of_rgb(width: int, height: int, pixels: bytes) -> Image: ...

@final
class ImageProcessor:
    def __init__(self, options: EngineOptions) -> None: ...
    @property
    def tile_size(self) -> int: ...
    def pixel_values(self, image: Image) -> bytes: ...

@final
class Request:
    def __init__(
        self,
        prompt: str | Sequence[int] | Chat,
        params: SamplingParams,
        *,
        stream: bool = False,
        seed_index: int | None = None,
        logits_processor: LogitsProcessor | None = None,
        processor_argument: object = None,
        lora: str = "",
        images: Sequence[Image] = (),
        lora_source: str = "",
    ) -> None: ...

@final
class PositionLogprobs:
    @property
    def logprob(self) -> float: ...
    @property
    def rank(self) -> int: ...
    @property
    def top(self) -> list[tuple[int, float]]: ...
    @property
    def listed(self) -> list[tuple[int, float]]: ...

class FinishReason(enum.Enum):
    UNFINISHED = 0
    STOP = 1
    LENGTH = 2
    ABORT = 3

@final
class CompletionOutput:
    @property
    def index(self) -> int: ...
    @property
    def text(self) -> str: ...
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def logprobs(self) -> list[PositionLogprobs]: ...
    @property
    def finish_reason(self) -> FinishReason: ...
    @property
    def stop_reason(self) -> int | str | None: ...
    @property
    def seed(self) -> int | None: ...
    @property
    def weight_version(self) -> int: ...
    @property
    def token_weight_versions(self) -> list[int]: ...
    @property
    def adapter_version(self) -> int: ...
    @property
    def token_adapter_versions(self) -> list[int]: ...

class RequestStatus(enum.Enum):
    RUNNING = 0
    FINISHED = 1
    FAILED = 2
    ENGINE_FAILED = 3

@final
class RequestOutput:
    @property
    def id(self) -> int: ...
    @property
    def status(self) -> RequestStatus: ...
    @property
    def error(self) -> str: ...
    @property
    def prompt_token_ids(self) -> list[int]: ...
    @property
    def prompt_logprobs(self) -> list[PositionLogprobs]: ...
    @property
    def num_cached_tokens(self) -> int: ...
    @property
    def outputs(self) -> list[CompletionOutput]: ...

# The engine

class LogprobsMode(enum.Enum):
    RAW = 0
    TEMPERATURE = 1
    PROCESSED = 2

class Quantization(enum.Enum):
    NONE = 0
    INT8 = 1

class SpeculativeMethod(enum.Enum):
    NONE = 0
    MTP = 1
    NGRAM = 2

class GenerationConfig(enum.Enum):
    AUTO = 0
    MODEL = 1
    NEUTRAL = 2

class LoadFormat(enum.Enum):
    AUTO = 0
    DUMMY = 1

@final
class Rendezvous:
    def __init__(
        self, host: str, port: int, process: int, processes: int, prefix: str = "", secret: str = ""
    ) -> None: ...

@final
class EngineOptions:
    def __init__(self) -> None: ...
    model: str
    revision: str
    dtype: str
    quantization: Quantization
    load_format: LoadFormat
    seed: int | None
    seed_stream: int | None
    logprobs_mode: LogprobsMode
    generation_config: GenerationConfig
    tensor_parallel_size: int
    data_parallel_size: int
    expert_tensor_parallel_size: int
    threads: int | None
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int | None
    kv_cache_tokens: int | None
    gpu_memory_utilization: float | None
    enable_prefix_caching: bool
    enforce_eager: bool
    enable_eplb: bool
    num_redundant_experts: int
    eplb_interval: int | None
    speculative_method: SpeculativeMethod
    num_speculative_tokens: int | None
    lora_modules: dict[str, str]
    chat_template: str
    chat_template_time: str
    allowed_local_media_path: list[str]
    allowed_media_domains: list[str]
    trace: str
    platform: str
    first_device: int | None
    backend: str
    external_launcher: bool
    rendezvous: Rendezvous | None
    timeout: float

def allowed_cpus() -> int: ...
def available_memory_bytes() -> int: ...
def plan_engine(options: EngineOptions) -> dict[str, Any]:
    """The fields of EnginePlan."""

def follow_engine(options: EngineOptions) -> None: ...

class RunningRequests(enum.Enum):
    FINISH = 0
    ABORT = 1
    KEEP = 2

@final
class OutputStream:
    """Destroying it aborts the request."""

    @property
    def id(self) -> int: ...
    def next(self) -> RequestOutput | None: ...
    def collect(self) -> RequestOutput: ...

@final
class WeightUpdate:
    def put(self, tensors: Sequence[NamedTensor], shard_holders: Group | None = None) -> None: ...
    def commit(self) -> int: ...
    def abandon(self, cause: str) -> None: ...

@final
class WeightSender:
    def __init__(self, group: Group) -> None: ...
    def put(self, tensor: NamedTensor) -> None: ...
    def commit(self) -> None: ...
    def abandon(self, cause: str) -> None: ...

@final
class Engine:
    def __init__(self, options: EngineOptions) -> None: ...
    def submit(self, request: Request) -> OutputStream: ...
    def generate(
        self,
        requests: Sequence[Request],
        on_output: Callable[[int, RequestOutput], object] | None = None,
        return_errors: bool = False,
    ) -> list[RequestOutput]:
        """Calls `on_output` on this thread, with the index and output of each request that ends.

        Any exception aborts them all. A request that fails alone has the status FAILED, and
        with `return_errors` so has one that the engine refuses.
        """

    def abort(self, id: int) -> None: ...
    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]: ...
    def tokenizer_info(self) -> dict[str, str]: ...
    def detokenize(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str: ...
    def apply_chat_template(self, chat: Chat, lora: str = "") -> str: ...
    def update_weights(
        self,
        tensors: Sequence[NamedTensor],
        running: RunningRequests = ...,
        shard_holders: Group | None = None,
    ) -> int: ...
    def begin_update(self, running: RunningRequests = ...) -> WeightUpdate: ...
    def update_weights_from_disk(
        self, model: str, running: RunningRequests = ..., revision: str = "main"
    ) -> int: ...
    def model_commit(self) -> str: ...
    def receive_weights(
        self, group: Group, src: int = 0, running: RunningRequests = ...
    ) -> int: ...
    def weight_version(self) -> int: ...
    def weights_digest(self) -> str: ...
    def load_adapter(self, name: str, source: str, running: RunningRequests = ...) -> int: ...
    def update_adapter(
        self,
        name: str,
        config_json: str,
        tensors: Sequence[NamedTensor],
        running: RunningRequests = ...,
        shard_holders: Group | None = None,
    ) -> int: ...
    def remove_adapter(self, name: str, running: RunningRequests = ...) -> None: ...
    def adapters(self) -> dict[str, dict[str, Any]]:
        """By name, the fields of AdapterInfo."""

    def sleep(
        self,
        level: int = 1,
        weights: bool = True,
        kv_cache: bool = True,
        running: RunningRequests = ...,
    ) -> None: ...
    def wake_up(self, weights: bool = True, kv_cache: bool = True) -> None: ...
    def is_sleeping(self) -> bool: ...
    def reset_prefix_cache(self) -> None: ...
    def plan(self) -> dict[str, Any]:
        """The fields of EnginePlan."""

    def seed(self) -> int: ...
    def stats(self) -> dict[str, Any]:
        """The fields of EngineStats."""

    def check_health(self) -> None: ...
    def check_serving(self) -> None: ...
    def shutdown(self) -> None:
        """Also called for every engine that is left when the interpreter exits."""

def default_sampling_fields(engine: Engine, is_chat: bool) -> dict[str, Any]: ...
def running_requests(running: object) -> RunningRequests: ...
def sleep_level(level: object) -> int: ...
def memory_tags(tags: object) -> tuple[bool, bool]:
    """Whether they name the weights and the KV cache."""

@final
class SglangPrompt:
    """Its images, processor and custom_params are left as they were given."""

    @property
    def refusal(self) -> str: ...
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def params(self) -> SamplingParams: ...
    @property
    def lora(self) -> str: ...
    @property
    def lora_source(self) -> str: ...
    @property
    def images(self) -> list[Any]: ...
    @property
    def processor(self) -> Any: ...
    @property
    def custom_params(self) -> Any: ...
    def replies(self, output: RequestOutput, seconds: float) -> list[dict[str, Any]]: ...

def read_sglang_call(
    engine: Engine, arguments: Mapping[str, Any]
) -> tuple[list[SglangPrompt], bool]:
    """The prompts of a body of /generate, and whether they came as a batch."""
