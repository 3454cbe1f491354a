"""A model hub on loopback that answers as huggingface.co does, and fails on request.

Small files redirect within the hub. Weights redirect to a second server, the storage.
"""

import hashlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic
from urllib.parse import quote, unquote


@dataclass
class Request:
    server: str
    method: str
    path: str
    headers: dict
    time: float = field(default_factory=monotonic)


def etag(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests.append(Request(self.server.role, self.command, self.path, dict(self.headers)))
        path = unquote(self.path)
        authorised = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if hub.outages:
            outage = hub.outages.pop(0)
            self.reply(*outage) if isinstance(outage, tuple) else self.reply(outage)
        elif self.server.role == "storage":
            self.send_weights(hub, hub.files[path[1:]])
        elif not authorised:
            self.reply(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is gated"})
        elif path.startswith("/cached/"):
            self.reply(200, body=hub.files[path.removeprefix("/cached/")])
        elif path.startswith(f"/{hub.repo}/resolve/"):
            self.resolve(hub, *map(unquote, self.path.split("/", 5)[4:]))
        elif hub.is_mirror and path.startswith(f"/api/models/{hub.repo}/revision/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, body=json.dumps({"siblings": siblings}).encode())
        else:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def resolve(self, hub, revision, name):
        if revision not in (*hub.refs, hub.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name in hub.stray_404s:
            hub.stray_404s.remove(name)
            return self.reply(404)
        if name not in hub.files and hub.is_mirror:
            return self.reply(404)
        headers = {"X-Repo-Commit": hub.commit}
        if name not in hub.files:
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["X-Linked-Etag"] = f'"{hub.etags.get(name) or etag(name, hub.files[name])}"'
        if not name.endswith(".safetensors"):
            return self.reply(307, headers | {"Location": f"/cached/{quote(name)}"}, b"moved")
        headers["X-Linked-Size"] = len(hub.files[name])
        self.reply(302, headers | {"Location": f"{hub.storage_url}/{quote(name)}"}, b"moved")

    def send_weights(self, hub, content):
        fault = hub.faults.pop(0) if hub.faults else None
        ranged = "Range" in self.headers and fault != "ignore range"
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if ranged else 0
        body = content[start:]
        headers = {"Content-Length": len(body)}
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if fault == "corrupt":
            body = bytes([body[0] ^ 1]) + body[1:]
        half = len(body) // 2
        self.reply(206 if ranged else 200, headers, body[:half])
        if fault == "stall":
            hub.stalled.set()
            hub.release.wait()
        if fault != "cut":
            self.wfile.write(body[half:])

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, hub, role, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.role = hub, role
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class MockHub:
    repo = "org/model"

    def __init__(self, files, tls=None):
        self.files = dict(files)
        self.commit = "a" * 40
        self.refs = ["main"]  # They all lead to that commit.
        self.is_mirror = False  # Then a 404 has no headers, and the files can be listed.
        self.stray_404s = []  # Each name here gets one that has no headers.
        self.token = None
        self.etags = {}  # Overrides, by file name.
        self.outages = []  # For the next requests: statuses, or pairs of a status and headers.
        self.faults = []  # For the next requests of weights: cut, corrupt, stall or ignore range.
        self.stalled, self.release = threading.Event(), threading.Event()
        self.requests = []
        self.servers = [Server(self, "hub", tls), Server(self, "storage", tls)]
        self.url, self.storage_url = (server.url for server in self.servers)

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }

    def downloads(self):
        """The Range header of each request for weights."""
        return [r.headers.get("Range") for r in self.requests if r.server == "storage"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.release.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()
