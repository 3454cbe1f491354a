import os
from pathlib import Path

from support import tiny_models
from support.llm import run, torchrun_command
from support.paths import LONG, ROOT


def test_fsdp2_and_ddp_on_two_ranks(tiny):
    names = tiny_models.CONFIGS if LONG else ["llama", "deepseek-v3"]
    command = torchrun_command(2, Path(__file__).with_name("on_two_ranks.py"), *map(tiny, names))
    path = f"{os.environ['PYTHONPATH']}:{ROOT / 'tests'}"
    run(*command, env={"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}, timeout=900)
