"""The process's world, and its groups along each axis of the mesh."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from urllib.parse import urlsplit

from lockstep import _core
from lockstep._engine.launch import number_variable, required_variable
from lockstep.distributed.group import (
    Collectives,
    ProcessGroup,
    backend_options,
    seconds,
    stateless_init_process_group,
    world_options,
)

__all__ = [
    "GroupCoordinator",
    "ProcessGroup",
    "destroy_distributed_environment",
    "destroy_model_parallel",
    "ensure_model_parallel_initialized",
    "get_dp_group",
    "get_ep_group",
    "get_etp_group",
    "get_mc2_group",
    "get_pp_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_world_size",
    "get_tp_group",
    "get_world_group",
    "init_distributed_environment",
    "initialize_model_parallel",
    "model_parallel_is_initialized",
    "stateless_init_process_group",
]


@dataclass
class _Environment:
    world: _core.World
    local_rank: int
    device: int
    backend: str
    platform: str
    world_group: "GroupCoordinator" = field(init=False)
    axes: "dict[str, GroupCoordinator]" = field(default_factory=dict)


_environment: _Environment | None = None


def _current() -> _Environment:
    if _environment is None:
        raise _core.InvalidArgument("call init_distributed_environment() first")
    return _environment


class GroupCoordinator(Collectives):
    """This rank's group among `group_ranks`, which partition the world.

    All ranks must make their coordinators in the same order. Arrays travel on the device group,
    which shares its communicator with other groups of the same ranks. Objects and bytes travel on
    a host group that belongs to this coordinator alone.
    """

    def __init__(
        self,
        group_ranks: Sequence[Sequence[int]],
        local_rank: int,
        torch_distributed_backend: str | None,
        use_device_communicator: bool,
        use_message_queue_broadcaster: bool = False,
        group_name: str | None = None,
        *,
        options: Mapping[str, object] | None = None,
    ) -> None:
        environment = _current()
        device = _core.GroupOptions(
            torch_distributed_backend or environment.backend,
            backend_options(options),
            environment.platform,
            environment.device if local_rank == environment.local_rank else local_rank,
        )
        self._coordinator = core = _core.Coordinator(
            environment.world,
            group_ranks,
            group_name or "anonymous",
            local_rank,
            device,
            use_device_communicator,
            use_message_queue_broadcaster,
        )
        super().__init__(core.host_group())
        self.unique_name = core.unique_name
        self.local_rank = local_rank
        self.cpu_group = ProcessGroup(core.host_group())
        self.device_group = ProcessGroup(core.device_group()) if use_device_communicator else None
        self._queue = core.queue() if use_message_queue_broadcaster else None
        # Ranks in the world. Next and previous wrap around.
        self.rank = core.rank
        self.ranks = core.ranks
        self.first_rank = core.first_rank
        self.last_rank = core.last_rank
        self.next_rank = core.next_rank
        self.prev_rank = core.previous_rank
        self.is_first_rank = self.rank == self.first_rank
        self.is_last_rank = self.rank == self.last_rank

    @property
    def _device(self) -> _core.Group:
        return self._coordinator.device_group()

    def broadcast_bytes(self, data: bytes | None = None, src: int = 0) -> bytes:
        """Member 0 sends through the message queue, if there is one, and so waits for nobody."""
        if self._queue is None or src != 0:
            return super().broadcast_bytes(data, src)
        if self.rank_in_group == 0:
            self._queue.write(data or b"")
            return data or b""
        if (message := self._queue.read()) is None:
            raise _core.CommError(f"the message queue of group {self.unique_name} is closed")
        return message

    def check_device_calls(self) -> None:
        """Fails the job unless all members have made the same calls on the platform's backend."""
        self._coordinator.check_device_calls()

    def suspend(self) -> bool:
        """Releases the device group's communicator and memory. Returns whether there was one."""
        return self._coordinator.suspend()

    def resume(self) -> bool:
        """Undoes suspend(), together with all members. Returns False if it was not suspended."""
        return self._coordinator.resume()

    def destroy(self) -> None:
        self._coordinator.close()


def _find_world(world_size: int, rank: int, method: str) -> tuple[_core.WorldOptions, int]:
    """Also returns the launcher's local rank, or -1."""
    if method == "env://" and world_size == rank == -1:
        launch = _core.read_launch_environment()
        return launch.world, launch.local_rank
    if method == "env://":
        host = required_variable("MASTER_ADDR")
        port = number_variable("MASTER_PORT", 1, 65535)
        return world_options(host, port, rank, world_size, ""), -1
    address = urlsplit(method)
    if address.scheme != "tcp" or address.hostname is None or address.port is None:
        raise _core.InvalidArgument(
            f"distributed_init_method is {method!r}; it must be env:// or tcp://HOST:PORT"
        )
    return world_options(address.hostname, address.port, rank, world_size, ""), -1


def init_distributed_environment(
    world_size: int = -1,
    rank: int = -1,
    distributed_init_method: str = "env://",
    local_rank: int = -1,
    backend: str = "auto",
    timeout: float | timedelta = 300,
    *,
    platform: str = "cpu",
) -> None:
    """Joins the job, by default from the variables of torchrun, mpirun or srun.

    It is independent of torch.distributed. A second call for the same world does nothing.
    """
    global _environment
    if _environment is not None:
        world = _environment.world
        if world_size not in (-1, world.size) or rank not in (-1, world.rank):
            raise _core.InvalidArgument(
                f"this process is rank {world.rank} of {world.size} already; call "
                "destroy_distributed_environment() first"
            )
        return
    options, launchers_local_rank = _find_world(world_size, rank, distributed_init_method)
    options.prefix = "distributed"
    options.timeout = seconds(timeout)
    world = _core.World(options)
    # The launcher's local rank would be the wrong index where each rank sees only its own device.
    device = local_rank if local_rank >= 0 else world.device_index()
    candidates = local_rank, launchers_local_rank, device
    local_rank = next(candidate for candidate in candidates if candidate >= 0)
    _environment = _Environment(world, local_rank, device, backend, platform)
    try:
        _environment.world_group = GroupCoordinator(
            [range(world.size)], local_rank, backend, True, group_name="world"
        )
    except BaseException:
        destroy_distributed_environment()
        raise


def initialize_model_parallel(
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    backend: str | None = None,
    *,
    data_parallel_size: int | None = None,
    expert_tensor_parallel_size: int = 1,
) -> None:
    """Makes the tp, pp, dp, ep, etp and mc2 groups, over a mesh of dp x pp x tp ranks."""
    environment = _current()
    size, tp = environment.world.size, tensor_model_parallel_size
    if environment.axes:
        raise _core.InvalidArgument("the groups exist already; call destroy_model_parallel() first")
    pp = pipeline_model_parallel_size
    dp = max(size // max(pp * tp, 1), 1) if data_parallel_size is None else data_parallel_size
    mesh = _core.Mesh(dp, tp, expert_tensor_parallel_size, pp)
    if mesh.size != size:
        sizes = f"dp x tp is {dp} x {tp}" + (f" in each of {pp} stages" if pp > 1 else "")
        raise _core.InvalidArgument(f"the world has {size} ranks, but {sizes}")
    rank_lists = {
        "tp": mesh.tp_groups(),
        "pp": mesh.pp_groups(),
        "dp": mesh.dp_groups(),
        "ep": mesh.ep_groups(),
        "etp": mesh.etp_groups(),
        "mc2": mesh.mc2_groups(),
    }
    try:
        for name, ranks in rank_lists.items():
            environment.axes[name] = GroupCoordinator(
                ranks, environment.local_rank, backend, True, name == "tp", name
            )
    except BaseException:
        destroy_model_parallel()
        raise


def model_parallel_is_initialized() -> bool:
    return _environment is not None and bool(_environment.axes)


def ensure_model_parallel_initialized(
    tensor_model_parallel_size: int, pipeline_model_parallel_size: int = 1
) -> None:
    """Makes the groups, or checks that those which exist have these sizes."""
    wanted = tensor_model_parallel_size, pipeline_model_parallel_size
    if not model_parallel_is_initialized():
        initialize_model_parallel(*wanted)
    elif wanted != (found := (get_tp_group().world_size, get_pp_group().world_size)):
        raise _core.InvalidArgument(f"the tensor and pipeline sizes are {found}, not {wanted}")


def _axis(name: str) -> GroupCoordinator:
    if not model_parallel_is_initialized():
        raise _core.InvalidArgument(f"there is no {name} group; call initialize_model_parallel()")
    return _current().axes[name]


def get_world_group() -> GroupCoordinator:
    return _current().world_group


def get_tp_group() -> GroupCoordinator:
    return _axis("tp")


def get_pp_group() -> GroupCoordinator:
    return _axis("pp")


def get_dp_group() -> GroupCoordinator:
    return _axis("dp")


def get_ep_group() -> GroupCoordinator:
    return _axis("ep")


def get_etp_group() -> GroupCoordinator:
    return _axis("etp")


def get_mc2_group() -> GroupCoordinator:
    """All ranks of a stage, with a communicator of its own, for sending tokens to experts."""
    return _axis("mc2")


def get_tensor_model_parallel_world_size() -> int:
    return get_tp_group().world_size


def get_tensor_model_parallel_rank() -> int:
    return get_tp_group().rank_in_group


def destroy_model_parallel() -> None:
    """Closes the groups of initialize_model_parallel(). It is safe to call at any time."""
    if _environment is None:
        return
    axes, _environment.axes = _environment.axes, {}
    with contextlib.ExitStack() as in_reverse:
        for group in axes.values():
            in_reverse.callback(group.destroy)


def destroy_distributed_environment() -> None:
    """Closes every coordinator and leaves the job. Safe at any time."""
    global _environment
    environment, _environment = _environment, None
    if environment is not None:
        environment.world.close()
