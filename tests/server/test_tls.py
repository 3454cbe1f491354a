"""The server over TLS, with real clients."""

import asyncio
import contextlib
import json
import resource
import ssl
import subprocess

import numpy as np
import pytest
from support.certificates import openssl, save_certificates
from support.cli import lockstep
from support.processes import wait_until
from support.server import post_head, read_reply, serving
from support.worded_model import tiny_weights

from lockstep import Client, CommError, InvalidArgument, digest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of completions.

BODY = {"prompt": "Once", "max_tokens": 24, "seed": 1, "ignore_eos": True}
ENDLESS = json.dumps(BODY | {"max_tokens": 100_000}).encode()


@pytest.fixture(scope="module")
def files(made_once):
    return made_once("certificates", save_certificates)


def identity(files):
    return ["--ssl-certfile", files / "chain.pem", "--ssl-keyfile", files / "server.key"]


def secured(model, files, *flags):
    return serving(model, *identity(files), *flags, ca_file=files / "root.pem")


@pytest.fixture(scope="module")
def secure(model, files):
    with secured(model, files, "--enable-control", "--served-model-name", "tiny") as running:
        yield running


def curl(files, url, *flags):
    command = ["curl", "-sS", "--noproxy", "*", "--cacert", files / "root.pem", url, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def client_hello():
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="localhost").do_handshake()
    return sent.read()


def is_closed_by_server(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass
    return True


def test_the_sdk_and_curl_get_what_plain_http_gives(secure, server, files):
    import openai

    expected = server.post("/v1/completions", BODY)["choices"][0]["text"]
    arguments = {"model": "tiny", "prompt": "Once", "extra_body": BODY}
    http = openai.DefaultHttpxClient(verify=secure.tls)
    with openai.OpenAI(base_url=f"{secure.url}/v1", api_key="none", http_client=http) as sdk:
        assert sdk.completions.create(**arguments).choices[0].text == expected
        stream = sdk.completions.create(**arguments, stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == expected

    url, post = f"{secure.url}/v1/completions", ["--json", json.dumps(BODY)]
    for version in (["--tlsv1.3"], ["--tls-max", "1.2"]):
        reply = curl(files, url, *post, *version)
        assert json.loads(reply.stdout)["choices"][0]["text"] == expected
    # Only the end of TLS tells an HTTP/1.0 client that its stream is whole.
    body = json.dumps(BODY | {"stream": True}).encode()
    with secure.tls.wrap_socket(
        secure.connect_plainly(), server_hostname="127.0.0.1", suppress_ragged_eofs=False
    ) as connection:
        connection.sendall(post_head("/v1/completions", len(body)).replace(b"1.1", b"1.0") + body)
        assert b"".join(iter(lambda: connection.recv(1 << 16), b"")).endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("count", [40, pytest.param(3000, marks=pytest.mark.long)])
def test_many_clients_connect_at_once(model, files, count):
    """3,000 handshakes are more than the default budget holds at a time."""
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    body = json.dumps(BODY | {"max_tokens": 1}).encode()

    async def call(server):
        options = {"ssl": server.tls, "ssl_handshake_timeout": 600}
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port, **options)
        writer.write(post_head("/v1/completions", len(body), "Connection: close\r\n") + body)
        reply = await reader.read()
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])["choices"][0]["text"]

    async def main(server):
        return await asyncio.gather(*(call(server) for _ in range(count)))

    with secured(model, files, "--client-timeout", 600) as server:
        assert len(set(asyncio.run(main(server)))) == 1


def test_requests_may_follow_each_other_at_once(secure):
    with secure.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n" * 2 + b"GET /is_paused HTTP/1.0\r\n\r\n")
        replies = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert replies.count(b"200 OK") == 3 and b"is_paused" in replies


@pytest.mark.parametrize("way", ["closes its socket", "ends TLS and keeps its socket"])
def test_a_client_that_leaves_frees_its_kv(secure, way):
    with secure.connect() as connection:
        connection.sendall(post_head("/v1/completions", len(ENDLESS)) + ENDLESS)
        secure.wait_for(num_requests_running=1)
        if way != "closes its socket":
            connection.setblocking(False)
            with contextlib.suppress(ssl.SSLError):
                connection.unwrap()
            secure.wait_until_idle()
    secure.wait_until_idle()


def test_the_client_sends_weights(secure):
    weights = tiny_weights(seed=1)
    with pytest.raises(InvalidArgument, match="nonsense"):
        secure.client.update_weights({"nonsense": np.zeros(1 << 22, np.float32)})
    secure.client.update_weights(iter(weights.items()))
    assert secure.client.weights_digest() == digest(weights)
    secure.client.update_weights(tiny_weights())
    assert secure.client.weights_digest() == digest(tiny_weights())


def test_the_wrong_scheme_or_authority_is_named(secure, files):
    plain = f"http://127.0.0.1:{secure.port}"
    with pytest.raises(InvalidArgument, match="this port speaks TLS; use https://"):
        Client(plain).update_weights(tiny_weights())
    assert "use https://" in curl(files, f"{plain}/health").stdout
    with pytest.raises(CommError, match="certificate verify failed"):
        Client(secure.url, ca_file=files / "stranger.pem").wait_until_ready()
    wait_until(lambda: "failed in the TLS handshake" in secure.log())
    with pytest.raises(InvalidArgument, match="need a URL with https://"):
        Client(plain, ca_file=files / "root.pem")
    with pytest.raises(InvalidArgument, match="cannot use ca_file .*absent"):
        Client(secure.url, ca_file=files / "absent")


@pytest.mark.parametrize("requirement", [1, 2])
def test_client_certificates(model, files, requirement):
    flags = ["--ssl-ca-certs", files / "root.pem", "--ssl-cert-reqs", requirement]
    with secured(model, files, *flags) as server:

        def showing(name):
            own = {"cert_file": files / f"{name}.pem", "key_file": files / f"{name}.key"}
            return Client(server.url, ca_file=files / "root.pem", **own)

        assert showing("client").status() == "ok"
        with pytest.raises(CommError, match="(?i)unknown.ca"):
            showing("stranger").status()
        url = f"{server.url}/health"
        assert (curl(files, url).returncode == 0) == (requirement == 1)
        # curl resumes the first connection's session for the second.
        own = ["--cert", files / "client.pem", "--key", files / "client.key"]
        assert curl(files, url, url, *own, "-H", "Connection: close").stdout.count('"ok"') == 2


@pytest.mark.serial
def test_time_limits_hold_in_the_handshake_and_after(model, files):
    with secured(model, files, "--client-timeout", 0.5) as server, contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(server.connect_plainly()) for _ in range(3)]
        stalled[1].sendall(client_hello()[:40])
        stalled[2].sendall(client_hello())
        stalled.append(stack.enter_context(server.connect()))
        with server.connect() as slow:
            slow.sendall(post_head("/v1/completions", 100) + b"{")
            assert read_reply(slow)[0] == 408
        assert all(map(is_closed_by_server, stalled))


def test_handshakes_count_toward_the_budget_and_wait_for_it(model, files):
    budget = 4 << 20
    with secured(model, files, "--client-memory-bytes", budget, "--client-timeout", 600) as server:
        with server.connect() as watcher, contextlib.ExitStack() as stack:

            def metric(name):
                watcher.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
                return float(read_reply(watcher)[1].split(f"\nlockstep_{name} ")[1].split()[0])

            for _ in range(30):
                stack.enter_context(server.connect_plainly()).sendall(client_hello()[:40])
            wait_until(lambda: metric("num_requests_waiting_for_memory") >= 20)
            assert budget / 2 < metric("client_memory_bytes") <= budget
        assert server.post("/v1/completions", BODY)["choices"]
        wait_until(lambda: server.metrics()["client_memory_bytes"] < 128 << 10)


@pytest.mark.long
def test_idle_clients_make_way_for_a_handshake(model, files):
    flags = ["--client-memory-bytes", 1 << 20, "--client-timeout", 600]
    with secured(model, files, *flags) as server, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(server.connect()) for _ in range(6)]
        for connection in idle:
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert read_reply(connection)[0] == 200
        assert server.post("/v1/completions", BODY)["choices"]
        assert is_closed_by_server(idle[0])


def test_a_drain_finishes_a_stream_and_waits_for_no_handshake(model, files):
    with secured(model, files, "--drain-timeout", 0) as server, server.connect_plainly() as stalled:
        stalled.sendall(client_hello()[:40])
        with server.endless() as stream:
            server.process.terminate()
            assert list(stream)[-1]["choices"][0]["finish_reason"] == "abort"
        assert server.exit_status() == 0


def test_one_file_as_an_editor_saves_it(model, files, tmp_path):
    text = (files / "server.key").read_text() + (files / "chain.pem").read_text()
    (tmp_path / "both").write_text(text, "utf-8-sig", newline="\r\n")
    with serving(model, "--ssl-certfile", tmp_path / "both", ca_file=files / "root.pem") as server:
        assert server.client.status() == "ok"


def test_bad_files_and_flags_are_refused_before_the_model_loads(files, tmp_path):
    key, chain = files / "server.key", files / "chain.pem"
    openssl(tmp_path, f"pkey -in {key} -aes128 -passout pass:secret -out new.key")
    openssl(tmp_path, f"ec -in {key} -aes128 -passout pass:secret -out old.key")
    openssl(tmp_path, "genpkey -algorithm ed25519 -out other-kind.key")
    openssl(tmp_path, f"x509 -in {chain} -outform der -out chain.der")
    (tmp_path / "cut.key").write_text(key.read_text()[:100])
    both = f"--ssl-certfile {chain} --ssl-keyfile"
    for flags, message in [
        (f"{both} new.key", "the key in --ssl-keyfile new.key is encrypted"),
        (f"{both} old.key", "the key in --ssl-keyfile old.key is encrypted"),
        (f"{both} absent", "--ssl-keyfile absent does not exist"),
        (f"{both} .", "--ssl-keyfile: cannot read ."),
        (f"{both} cut.key", "the private key in --ssl-keyfile cut.key cannot be used"),
        (f"{both} {files}/client.key", "does not belong to the first certificate"),
        (f"{both} other-kind.key", "does not belong to the first certificate"),
        (f"--ssl-certfile {chain}", "chain.pem holds no private key in PEM form"),
        (f"--ssl-certfile chain.der --ssl-keyfile {key}", "holds no certificate in PEM form"),
        (f"--ssl-keyfile {key}", "needs the server's certificate in --ssl-certfile"),
        ("--ssl-certfile ", "--ssl-certfile is empty"),
        (f"{both} {key} --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        (f"{both} {key} --ssl-cert-reqs 3", "must be 0"),
        (f"{both} {key} --ssl-ca-certs {chain}", "would check no client"),
        (f"{both} {key} --ssl-ca-certs {key} --ssl-cert-reqs 2", "holds no certificate"),
    ]:
        arguments = ["serve", "./no-model", "--port", 0, *flags.split(" ")]
        assert message in lockstep(*arguments, status=2, cwd=tmp_path).stderr
