"""Many clients at once."""

import asyncio
import json
import random
import re
from pathlib import Path

import aiohttp
import pytest
from safetensors.numpy import save
from support import cli
from support.paths import LONG
from support.processes import children, wait_until
from support.server import serving
from support.worded_model import tiny_weights

ROUTE = "/v1/completions"


def open_session(server):
    limits = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(300)}
    return aiohttp.ClientSession(server.url, raise_for_status=True, **limits)


async def read_stream(response, most_events=None):
    """Its choices, or None if it was dropped after that many."""
    choices = []
    async with response:
        async for line in response.content:
            if len(choices) == most_events:
                response.close()
                return None
            if line == b"data: [DONE]\n":
                return choices
            if line != b"\n":
                choices += json.loads(line.removeprefix(b"data: "))["choices"]
    raise AssertionError("the stream ended without [DONE]")


def joined(choices, field):
    return [item for choice in choices for item in field(choice)]


@pytest.mark.parametrize("layout", [["--tp", 1], ["--tp", 2, "--dp", 2]], ids=["one", "four"])
def test_200_clients_get_the_bits_of_a_batch_file(model, layout):
    rng = random.Random(0)
    prompts = [rng.choices(range(49152), k=rng.randint(1, 90)) for _ in range(200)]
    sampling = [
        {"seed": seed, "max_tokens": rng.randint(1, 24), "top_p": 0.9, "logprobs": 0}
        for seed in range(200)
    ]
    rows = [{"prompt_token_ids": ids, **own} for ids, own in zip(prompts, sampling, strict=True)]
    expected = [row["outputs"][0] for row in cli.generate(rows, "-m", model)]

    async def complete(session, index):
        streams = index % 2 == 1
        body = {"prompt": prompts[index], "stream": streams, "return_token_ids": True}
        response = await session.post(ROUTE, json=body | sampling[index])
        choices = await read_stream(response) if streams else (await response.json())["choices"]
        return {
            "text": "".join(choice["text"] for choice in choices),
            "token_ids": joined(choices, lambda choice: choice["token_ids"]),
            "token_logprobs": joined(choices, lambda choice: choice["logprobs"]["token_logprobs"]),
        }

    async def complete_all(server):
        async with open_session(server) as session:
            return await asyncio.gather(*(complete(session, index) for index in range(200)))

    with serving(model, *layout) as server:
        for found, sample in zip(asyncio.run(complete_all(server)), expected, strict=True):
            assert found.items() <= sample.items()


def resident_megabytes(server):
    """Of each of its processes."""
    ranks = [server.process.pid, *children(server.process.pid)]
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in ranks]
    return [int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1000 for status in statuses]


def most_growth(before, after):
    return max(end - start for start, end in zip(before, after, strict=True))


def disturb(client, rng):
    """Pauses and updates that lose no request."""
    pauses = rng.random() < 0.5
    if pauses:
        client.pause(running="keep")
    client.update_weights(tiny_weights(rng.randrange(2)), running="keep")
    if pauses:
        client.resume()


async def thousand_streams(server, rng, tokens):
    """Returns the weight versions that each stream has seen, if it was not dropped."""
    body = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "return_token_ids": True}
    async with open_session(server) as session:
        # An open update holds them back, so that all are open at once.
        update_id = server.call("PUT", "/weights?more=1", save(tiny_weights()))["update_id"]
        requests = (session.post(ROUTE, json=body | {"prompt": [i] * 20}) for i in range(1000))
        responses = await asyncio.gather(*requests)
        assert server.metrics()["num_requests_waiting"] == 1000
        server.call("PUT", f"/weights?update_id={update_id}")

        dropped = set(rng.sample(range(1000), 333))
        drops = [rng.randrange(3) if index in dropped else None for index in range(1000)]
        reading = asyncio.gather(*map(read_stream, responses, drops))
        while not (await asyncio.wait([reading], timeout=0.1))[0]:
            await asyncio.to_thread(disturb, server.client, rng)

    kept = [choices for index, choices in enumerate(reading.result()) if index not in dropped]
    assert [choices[-1]["finish_reason"] for choices in kept] == ["length"] * 667
    return [joined(choices, lambda choice: choice["token_weight_versions"]) for choices in kept]


def test_a_thousand_streams_with_drops_updates_and_pauses(model):
    rng, tokens = random.Random(1), 100 if LONG else 24
    few_files = ["prlimit", "--nofile=1024:"]  # The usual soft limit.
    with serving(model, "--enable-control", "--tp", 2, launcher=few_files) as server:
        files = Path(f"/proc/{server.process.pid}/fd")
        start_files, start_megabytes = len(list(files.iterdir())), resident_megabytes(server)
        for _ in range(3 if LONG else 1):
            versions = asyncio.run(thousand_streams(server, rng, tokens))
            assert all(len(seen) == tokens and seen == sorted(seen) for seen in versions)
            assert any(seen[0] != seen[-1] for seen in versions)
            server.wait_until_idle()

        # The KV pool and the scratch memory keep the pages that they have used, until a sleep.
        server.client.sleep()
        server.client.wake_up()
        wait_until(lambda: len(list(files.iterdir())) <= start_files)
        wait_until(lambda: most_growth(start_megabytes, resident_megabytes(server)) < 8, seconds=10)
        print(f"MB at the start: {start_megabytes}; at the end: {resident_megabytes(server)}")
