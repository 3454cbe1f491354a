"""vllm_mode="server": all of a trainer's processes share a server, to which the first one talks."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object
from safetensors.torch import save_file

from lockstep._transfer.sender import Pair
from lockstep._trl.client import ServerClient
from lockstep._trl.groups import Group, Sample, own_share
from lockstep._trl.policy import ADAPTER, Adapter
from lockstep._verl.peers import describe_error, rebuild_error


class ServedEngine:
    """Every process makes every call, and gets the first one's error."""

    client: ServerClient
    """Only the first process has it."""

    def __init__(self, accelerator: Accelerator, url: str, group_port: int, timeout: float) -> None:
        self._accelerator = accelerator

        def connect() -> Any:
            self.client = ServerClient(url, group_port=group_port, connection_timeout=timeout)
            self.client.init_communicator(accelerator.device)
            return self.client.get_server_info()["model_config"]

        served = self._on_first(connect)
        self.dtype: str = served["dtype"].removeprefix("torch.")
        self.quantization: str = served["quantization"] or "none"
        self.kv_cache_dtype: str = served["kv_cache_dtype"]
        self.max_model_len: int = served["max_model_len"]

    def update_weights(self, named_tensors: Iterator[Pair]) -> None:
        """Gathering a sharded tensor needs every process, so each goes through all of them."""

        def send() -> None:
            try:
                self.client.send(named_tensors)
            finally:
                deque(named_tensors, maxlen=0)

        if not self._accelerator.is_main_process:
            deque(named_tensors, maxlen=0)
        self._on_first(send)

    def update_adapter(self, adapter: Adapter, output_dir: Path) -> None:
        """The server takes adapters only as files."""

        def load() -> None:
            folder = output_dir.resolve() / f".{ADAPTER}"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "adapter_config.json").write_text(adapter.config)
            save_file(adapter.tensors, folder / "adapter_model.safetensors")
            self.client.server.load_adapter(ADAPTER, folder)

        self._on_first(load)

    def sample(
        self, groups: list[Group], settings: dict[str, Any], adapter: str | None
    ) -> list[Sample]:
        by_process = gather_object([groups])
        samples = self._on_first(lambda: self.client.sample(sum(by_process, []), settings, adapter))
        return own_share(samples, by_process, self._accelerator.process_index)

    def _on_first(self, action: Callable[[], Any]) -> Any:
        if not self._accelerator.is_main_process:
            result, error = broadcast_object_list([None, None])
            if error is not None:
                raise rebuild_error(0, error)
            return result
        try:
            result = action()
        except Exception as error:
            broadcast_object_list([None, describe_error(error)])
            raise
        broadcast_object_list([result, None])
        return result
