"""Measures the time from a PNG file and a question to the first token, beside transformers.

Both have the model loaded, by default in BF16, and take turns on new images, so that no cache
helps. It needs the lockstep package, torch, transformers and pillow in this Python.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from lockstep import LLM, SamplingParams

FirstToken = Callable[[Path], object]


def chat_about(image: Path) -> list[Any]:
    parts = [{"type": "image", "image": str(image)}, {"type": "text", "text": "What is this?"}]
    return [{"role": "user", "content": parts}]


def load_transformers(name: str, threads: int, dtype: torch.dtype) -> FirstToken:
    torch.set_num_threads(threads)
    auto: Any = transformers
    processor = auto.AutoProcessor.from_pretrained(name)
    model = auto.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)

    def first_token(image: Path) -> object:
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(
            chat_about(image), add_generation_prompt=True, **options
        )
        return model.generate(**inputs.to(dtype), max_new_tokens=1, do_sample=False)

    return first_token


def seconds_of(first_token: FirstToken, image: Path) -> float:
    start = time.perf_counter()
    first_token(image)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--width", type=int, default=640)
    parser.add_argument("--height", type=int, default=480)
    parser.add_argument(
        "--peer-dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="float32 is transformers' faster one on a CPU without BF16 instructions",
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    args = parser.parse_args()

    peer = load_transformers(args.model, args.threads, getattr(torch, args.peer_dtype))
    params = SamplingParams(max_tokens=1, temperature=0)
    ours, theirs = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, threads=args.threads, allowed_local_media_path=folder) as llm,
    ):

        def first_token(image: Path) -> object:
            return llm.chat(chat_about(image), params, use_tqdm=False)

        path = Path(folder) / "noise.png"
        shape = args.height, args.width, 3
        for seed in range(args.rounds + 1):
            pixels = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
            Image.fromarray(pixels).save(path)
            ours.append(seconds_of(first_token, path))
            theirs.append(seconds_of(peer, path))
            print(f"{ours[-1]:.2f} s and {theirs[-1]:.2f} s", flush=True)
    our_time, their_time = median(ours[1:]), median(theirs[1:])
    print(f"Lockstep {our_time:.2f} s, transformers {transformers.__version__} {their_time:.2f} s")
    print(f"Lockstep is {their_time / our_time:.2f} times as fast")


if __name__ == "__main__":
    main()
