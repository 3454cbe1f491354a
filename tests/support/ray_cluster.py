"""A Ray cluster of one or two nodes, each on a test host from which no route leads outside.

So a test cannot call `ray.init()` itself. It runs a program on the head's host, where `ray.init()`
finds the cluster.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import psutil
from support.environments import environment
from support.hosts import Host, two_hosts
from support.processes import running

PORT = 6379
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds a node's address by connecting a socket to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_DEDUP_LOGS": "0",
    # These spare a small, busy machine, and keep Ray from killing workers for others' memory.
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # At its default of 15, any other test would starve the workers.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_raylet_start_wait_time_s": "300",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "wire",  # For torch.distributed: the hosts have no names.
}
NODE = {
    "num_cpus": 2,
    "num_gpus": 0,
    "resources": {"TPU": 0},  # With a TPU, Ray would ask Google's metadata service about it.
    "object_store_memory": 200 << 20,
    "include_dashboard": False,
    "no_monitor": True,
}


def workers_under(pid):
    """The pids of the engines' workers that descend from this process."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.exe().endswith("lockstep-worker"):
                found.append(process.pid)
    return sorted(found)


@dataclass
class Node:
    host: Host
    id: str
    process: subprocess.Popen

    def end(self):
        """Kills all of its processes, as if the machine had failed."""
        self.process.stdin.close()
        self.process.wait()


class Cluster:
    def __init__(self, stack, variables):
        self._stack = stack
        self._hosts = stack.enter_context(two_hosts())
        # The paths of Ray's sockets must be short, which pytest's folders are not.
        self.folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        self.address = f"{self._hosts[0].address}:{PORT}"
        self.env = SETTINGS | {"RAY_ADDRESS": self.address, "RAY_TMPDIR": self.folder} | variables
        self.nodes = []

    def add_node(self, **params):
        """Takes keywords of RayParams. The second node may be ended, and then added again."""
        is_head = not self.nodes
        host = self._hosts[0 if is_head else 1]
        role = {"gcs_server_port": PORT} if is_head else {"gcs_address": self.address}
        place = {"node_ip_address": host.address, "temp_dir": f"{self.folder}/ray"}
        params = NODE | role | place | params
        params["resources"] = NODE["resources"] | params["resources"]
        command = host.command(sys.executable, "-m", "support.ray_node", json.dumps(params))
        process = self._stack.enter_context(running(command, self.env, stderr=None))
        node = Node(host, process.stdout.readline().strip(), process)
        self._stack.callback(node.end)
        assert node.id, "the node of Ray did not start"
        self.nodes[1:] = [node]
        return node

    def command(self, *words):
        """A command line that runs on the head's host. Give it the variables `env`."""
        return self.nodes[0].host.command(*words)

    def run(self, *words, env=None, timeout=600, check=True, **options):
        """Runs a program on the head's host, and returns the CompletedProcess."""
        env = os.environ | self.env | (env or {})
        options |= {"capture_output": True, "encoding": "utf-8", "timeout": timeout}
        result = subprocess.run(self.command(*words), env=env, **options)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def python(self, *arguments, **options):
        return self.run(sys.executable, *arguments, **options)


@contextlib.contextmanager
def ray_cluster(*nodes, environments=(), env=None):
    """Each node is a dict of RayParams' keywords. Its workers have the environments, and `env`."""
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, environment(*environments, "ray") | (env or {}))
        for node in nodes or [{}]:
            cluster.add_node(**node)
        yield cluster
