"""Two test hosts: network namespaces joined by one link, which cannot share memory."""

import contextlib
import subprocess
from dataclasses import dataclass

import pytest
from support.processes import running

# Says when it is inside the new namespace, and keeps that alive.
HOLD = ["sh", "-c", "echo ready && exec cat"]


@dataclass
class Host:
    pid: int
    address: str

    def command(self, *words):
        """A command line that runs on this host, as the process that is started."""
        enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]
        return [*enter, *map(str, words)]

    def ip(self, arguments):
        subprocess.run(self.command("ip", *arguments.split()), check=True, capture_output=True)

    def limit_link(self, rate):
        """Of what this host sends, in tc's units, such as "1gbit"."""
        bucket = f"qdisc add dev wire root tbf rate {rate} burst 16kb latency 50ms"
        subprocess.run(self.command("tc", *bucket.split()), check=True, capture_output=True)

    def cut_link(self):
        """Packets vanish from now on, and neither side is told."""
        self.ip("link set dev wire down")


def _start(stack, command, address):
    holder = stack.enter_context(running([*command, *HOLD]))
    if holder.stdout.readline() != "ready\n":
        pytest.skip(f"network namespaces are not allowed here: {holder.stderr.read().strip()}")
    return Host(holder.pid, address)


@contextlib.contextmanager
def two_hosts():
    """Skips the test where namespaces are not allowed."""
    with contextlib.ExitStack() as stack:
        first = _start(stack, ["unshare", "--user", "--map-root-user", "--net"], "10.0.0.1")
        second = _start(stack, first.command("unshare", "--net"), "10.0.0.2")
        try:
            first.ip(f"link add name wire type veth peer name wire netns {second.pid}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"veth links are not allowed here: {error.stderr.decode().strip()}")
        for host in (first, second):
            host.ip(f"address add {host.address}/24 dev wire")
            host.ip("link set dev wire up")
            host.ip("link set dev lo up")
        yield first, second
