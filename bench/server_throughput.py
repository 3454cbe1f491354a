"""Compares 200 concurrent clients of `lockstep serve` with the same requests in a batch file.

They take turns, and their bits must be equal. The clients share the server's CPUs. Other flags
go to the engine.
"""

import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.batch_job import Row, rows_of
from harness.programs import output_of
from harness.report import report
from harness.rounds import Figures, medians, program_parser
from harness.workloads import Job

Bits = list[tuple[list[int], list[float]]]


def time_batch(program: Path, flags: list[str], rows: list[Row]) -> tuple[float, Bits]:
    with tempfile.TemporaryDirectory() as folder:
        source, stats = Path(folder) / "rows.jsonl", Path(folder) / "stats"
        source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        output = output_of([program, "generate", "-i", source, "--stats", stats, *flags])
        run_seconds = json.loads(stats.read_text())["run_seconds"]
    samples = [json.loads(line)["outputs"][0] for line in output.split("\n")[:-1]]
    return run_seconds, [(sample["token_ids"], sample["token_logprobs"]) for sample in samples]


@contextmanager
def serving(program: Path, flags: list[str]) -> Iterator[int]:
    """Yields its port. Each run has a new server, so that the prefix cache finds nothing."""
    command = [str(program), "serve", "--port", "0", *flags]
    with tempfile.NamedTemporaryFile("a") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (found := re.search(r"listening on \S+:(\d+)\n", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.05)
            yield int(found[1])
        finally:
            server.terminate()


async def post(port: int, row: Row, stream: bool) -> bytes:
    """By HTTP/1.0, whose replies end with the connection, so that a client costs little."""
    fields = {"prompt" if key == "prompt_token_ids" else key: value for key, value in row.items()}
    body = json.dumps(fields | {"stream": stream, "return_token_ids": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write((head + body).encode())
    reply = await reader.read()
    writer.close()
    return reply.partition(b"\r\n\r\n")[2]


def bits_of(body: bytes) -> tuple[list[int], list[float]]:
    texts = [text.removeprefix(b"data: ") for text in body.strip().split(b"\n\n")]
    choices: list[Any] = [json.loads(text)["choices"][0] for text in texts if text != b"[DONE]"]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    return tokens, [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]


async def time_clients(port: int, rows: list[Row], stream: bool) -> tuple[float, Bits]:
    start = time.perf_counter()
    bodies = await asyncio.gather(*(post(port, row, stream) for row in rows))
    return time.perf_counter() - start, list(map(bits_of, bodies))


def main() -> None:
    parser = program_parser(__doc__)
    args, flags = parser.parse_known_args()

    job = Job(prompts=200, prompt_tokens=32, samples=1, new_tokens=64)
    rows = [row | {"seed": random.getrandbits(63)} for row in rows_of(job, logprobs=0)]

    def one_round() -> Figures:
        times = {}
        times["A batch file"], expected = time_batch(args.lockstep, flags, rows)
        for name, stream in (("Whole replies", False), ("Streams", True)):
            with serving(args.lockstep, flags) as port:
                times[name], found = asyncio.run(time_clients(port, rows, stream))
            if found != expected:
                sys.exit(f"{name}: the bits differ from the batch file's")
        return times

    times = medians(one_round, args.rounds)
    batch = times.pop("A batch file")
    ratios = {f"{name} over a batch file": batch / taken for name, taken in times.items()}
    report({"A batch file, tokens/s": job.streams * job.new_tokens / batch} | ratios)


if __name__ == "__main__":
    main()
