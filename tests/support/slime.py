"""Plays slime's part against servers.

As in slime, the trainer is a process that only uses torch.distributed, and others make the HTTP
calls for it. It uses nothing of Lockstep's.
"""

import contextlib
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

from support.ranks import free_port
from support.server import serving

GROUP = "slime-pp_0"

# Trainers are forked from one process that has imported torch, since that takes seconds.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch.distributed"])


def receiving(model, *flags):
    """A server that can join a trainer's group."""
    return serving(model, "--enable-control", *flags, env={"LOCKSTEP_PYTHON": sys.executable})


class _Rank0:
    def __init__(self):
        self.groups = {}
        self.stores = {}

    def listen(self, name, port, size):
        from torch.distributed import PrefixStore, rendezvous

        store, _, _ = next(rendezvous(f"tcp://127.0.0.1:{port}", 0, size))
        self.stores[name] = PrefixStore(name, store)

    def join(self, name, size):
        from torch.distributed import distributed_c10d as c10d

        store, timeout = self.stores.pop(name), c10d.default_pg_timeout
        group, _ = c10d._new_process_group_helper(
            size, 0, [], c10d.Backend("gloo"), store, group_name=name, timeout=timeout
        )
        c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
        self.groups[name] = group

    def broadcast(self, name, arrays, dtype, is_flat):
        import torch

        tensors = [torch.from_numpy(array).to(getattr(torch, dtype)) for array in arrays]
        if is_flat:
            tensors = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])]
        tensors = [t.view(torch.uint8) if t.itemsize == 1 else t for t in tensors]  # For Gloo.
        group = self.groups[name]
        for work in [torch.distributed.broadcast(t, 0, group, async_op=True) for t in tensors]:
            work.wait()

    def destroy(self, name):
        import torch

        torch.distributed.destroy_process_group(self.groups.pop(name))


def _obey(pipe):
    import torch

    # A trainer has a default group of its own ranks, which the servers are not in.
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    rank = _Rank0()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(rank, method)(*arguments))
        except RuntimeError as error:
            pipe.send(str(error))


class Slime:
    def __init__(self, servers, pool):
        self.servers = servers
        self._pool = pool
        self._pipe, theirs = _PROCESSES.Pipe()
        self.trainer = _PROCESSES.Process(target=_obey, args=(theirs,))
        self.trainer.start()

    def tell(self, method, *arguments):
        """Has the trainer do something, and raises what it raises."""
        self._pipe.send((method, arguments))
        assert self._pipe.poll(120), "the trainer hangs"
        if error := self._pipe.recv():
            raise RuntimeError(error)

    def kill(self):
        self.trainer.kill()
        self.trainer.join()

    def start(self, path, body, status=200):
        return [self._pool.submit(s.post, path, body, status=status) for s in self.servers]

    def post(self, path, body=None, status=200):
        return [call.result(60) for call in self.start(path, body or {}, status)]

    def meet(self, group=GROUP):
        """The rendezvous up to the point where the group is made. Returns the group's size."""
        counts = [server.get("/server_info")["num_gpus"] for server in self.servers]
        size, port = sum(counts) + 1, free_port()
        body = {"master_address": "127.0.0.1", "master_port": port, "world_size": size}
        body |= {"group_name": group, "backend": "gloo"}
        calls = [
            self._pool.submit(
                server.post,
                "/init_weights_update_group",
                body | {"rank_offset": 1 + sum(counts[:index])},
            )
            for index, server in enumerate(self.servers)
        ]
        self.tell("listen", group, port, size)
        assert all(call.result(60)["success"] for call in calls)
        return size

    def connect(self, group=GROUP):
        self.tell("join", group, self.meet(group))

    def disconnect(self, group=GROUP):
        calls = self.start("/destroy_weights_update_group", {"group_name": group})
        self.tell("destroy", group)
        assert all(call.result(60)["success"] for call in calls)

    def announce(self, bucket, status=200, dtype="float32", group=GROUP, **fields):
        body = {"names": list(bucket), "dtypes": [dtype] * len(bucket), "group_name": group}
        body |= {"shapes": [array.shape for array in bucket.values()], "flush_cache": False}
        return self.start("/update_weights_from_distributed", body | fields, status)

    def send(self, bucket, status=200, dtype="float32", group=GROUP, **fields):
        """Returns the first server's reply."""
        calls = self.announce(bucket, status, dtype, group, **fields)
        self.tell("broadcast", group, list(bucket.values()), dtype, "load_format" in fields)
        return [call.result(60) for call in calls][0]  # noqa: RUF015 - all must have answered.

    def pause(self, mode="abort"):
        self.post("/pause_generation", {"mode": mode})
        for server in self.servers:
            server.get("/flush_cache")

    def update(self, weights, version, **options):
        self.pause()
        for bucket in buckets(weights):
            self.send(bucket, weight_version=version, **options)
        self.post("/continue_generation")


def buckets(weights, size=4):
    pairs = list(weights.items())
    return [dict(pairs[start : start + size]) for start in range(0, len(pairs), size)]


@contextlib.contextmanager
def slime(*servers):
    with ThreadPoolExecutor() as pool:
        player = Slime(servers, pool)
        try:
            yield player
        finally:
            player.kill()
