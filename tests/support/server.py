"""Runs `lockstep serve` on a free port of loopback, and talks to it."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from support.cli import command
from support.processes import running, wait_until

from lockstep import Client

# With the tests' model, it outlasts any test that does not end it.
ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}


class Server:
    def __init__(self, process, log_path, ca_file=None):
        self.process = process
        self._log_path = log_path
        self.port = int(wait_until(self._listening)[1])
        self.tls = ssl.create_default_context(cafile=ca_file) if ca_file else None
        self.url = f"{'https' if ca_file else 'http'}://127.0.0.1:{self.port}"
        self.client = Client(self.url, timeout=60, ca_file=ca_file)

    def _listening(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"listening on https?://\S+:(\d+)\n", self.log())

    def log(self):
        return self._log_path.read_text()

    def exit_status(self):
        return self.process.wait(60)

    def connect_plainly(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def connect(self):
        plain = self.connect_plainly()
        return self.tls.wrap_socket(plain, server_hostname="127.0.0.1") if self.tls else plain

    @contextlib.contextmanager
    def response(self, method, path, body=None, headers=None):
        """Leaving the block drops the connection."""
        if isinstance(body, dict | list):
            body = json.dumps(body)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.sock = self.connect()
        with contextlib.closing(connection):
            connection.request(method, path, body, headers or {})
            with connection.getresponse() as response:
                yield response

    def call(self, method, path, body=None, status=200, headers=None):
        """The reply, or an error's message."""
        with self.response(method, path, body, headers) as response:
            text = response.read().decode()
        assert response.status == status, text
        reply = json.loads(text)
        return reply if status == 200 else reply["error"]["message"]

    def get(self, path, **options):
        return self.call("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.call("POST", path, body, **options)

    @contextlib.contextmanager
    def stream(self, path, body):
        """Yields an iterator of its events."""
        with self.response("POST", path, body | {"stream": True}) as response:
            assert response.status == 200, response.read()
            yield events(response)

    @contextlib.contextmanager
    def endless(self, **fields):
        """A stream of /v1/completions that has begun."""
        body = {"prompt": [5, 6], "max_tokens": ENDLESS["max_new_tokens"], "ignore_eos": True}
        with self.stream("/v1/completions", body | fields) as stream:
            next(stream)
            yield stream

    def metrics(self):
        """By name without its prefix, with the values of any labels after it."""
        with self.response("GET", "/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            " ".join([sample.name.removeprefix("lockstep_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(num_requests_queued=0, num_requests_running=0, kv_cache_tokens_in_use=0)


def events(response):
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line != b"\n":
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


def last(stream):
    *_, event = stream
    return event


def lasting(reply):
    """A reply of /generate, without what differs from call to call."""
    if isinstance(reply, list):
        return list(map(lasting, reply))
    varying = {name: type(reply["meta_info"][name]) for name in ("id", "e2e_latency")}
    return reply | {"meta_info": reply["meta_info"] | varying}


def post_head(path, length, extra=""):
    return f"POST {path} HTTP/1.1\r\n{extra}Content-Length: {length}\r\n\r\n".encode()


def read_reply(connection):
    """The status and body of the next reply on a socket."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


@contextlib.contextmanager
def serving(model, *flags, env=None, launcher=(), ca_file=None):
    named = ["-m", model] if model else []
    arguments = [*launcher, *command("serve", *named, "--port", 0, *flags)]
    with tempfile.NamedTemporaryFile("a") as log:
        environment = {"LOCKSTEP_LOG_LEVEL": "info", "LOCKSTEP_API_KEY": ""} | (env or {})
        with running(arguments, environment, stderr=log) as process:
            yield Server(process, Path(log.name), ca_file)
