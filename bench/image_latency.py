"""Measures the time from a PNG file and a question to the first token, beside transformers.

Both have the model loaded, by default in BF16, and take turns on new images, so that no cache
helps. It needs the lockstep package, torch, transformers and pillow in this Python.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from harness.report import report
from harness.rounds import Figures, argument_parser, medians, seconds
from PIL import Image

from lockstep import LLM, SamplingParams

FirstToken = Callable[[Path], object]
OURS, THEIRS = "Lockstep, s", f"transformers {transformers.__version__}, s"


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


def main() -> None:
    parser = argument_parser(__doc__)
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
    args = parser.parse_args()

    peer = load_transformers(args.model, args.threads, getattr(torch, args.peer_dtype))
    params = SamplingParams(max_tokens=1, temperature=0)
    random = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(args.model, threads=args.threads, allowed_local_media_path=folder) as llm,
    ):

        def one_round() -> Figures:
            path = Path(folder) / "noise.png"
            pixels = random.integers(256, size=(args.height, args.width, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(path)
            return {
                OURS: seconds(lambda: llm.chat(chat_about(path), params, use_tqdm=False)),
                THEIRS: seconds(lambda: peer(path)),
            }

        times = medians(one_round, args.rounds, warm_up=True)
    report(times | {"Speed over transformers'": times[THEIRS] / times[OURS]})


if __name__ == "__main__":
    main()
