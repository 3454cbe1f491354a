"""One node of a test's Ray cluster, which lasts until its standard input closes.

Its argument is the keywords of RayParams as JSON. It prints one line when the node is up.
"""

import contextlib
import ctypes
import json
import sys

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

PR_SET_CHILD_SUBREAPER = 36


class QuietNode(Node):
    def start_api_server(self, **_):
        """That process probes the clouds' metadata services and reports to Ray's makers, even with
        the dashboard and the usage statistics off."""


def end_descendants():
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def main():
    # Orphans stay our descendants, so none is missed at the end.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    params = RayParams(**json.loads(sys.argv[1]))
    try:
        is_head = params.gcs_address is None
        node = QuietNode(params, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
        print(node.node_id, flush=True)
        sys.stdin.read()
    finally:
        end_descendants()


if __name__ == "__main__":
    main()
