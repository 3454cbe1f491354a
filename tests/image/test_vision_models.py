"""Whole jobs with images: against transformers, and against each other."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from support import tiny_vlm
from support.cli import generate, generate_with_stats, lockstep, to_jsonl
from support.image_files import data_url, saved
from support.kernel_sets import BEST_KERNEL_SET, KERNEL_SETS, using
from support.layouts import Layout, check_layouts
from support.paths import LONG
from support.tiny_vlm import IMAGE_TOKEN, random_image

SCORED = "--dtype float32 --logprobs 0 --prompt-logprobs 0 --seed 1".split()
# transformers would take a sampled <image> for one more placeholder.
SAMPLED = ["--max-tokens", 12, "--ignore-eos", "--logit-bias", f"{IMAGE_TOKEN}:-100"]

# One crop to nine, scaled up and down; then several images, of which two are the same.
SIZES = [[(1, 1)], [(300, 20)], [(31, 57)], [(126, 126)], [(500, 333)]]
SIZES += [[(40, 90), (90, 40)], [(64, 9), (7, 50), (64, 9)]]
CASES = [
    ("See " + "<image>, " * len(sizes) + "well?", [random_image(*size) for size in sizes])
    for sizes in SIZES
]
ROWS = [{"prompt": text, "images": list(map(data_url, images))} for text, images in CASES]


def largest_error(folder, cases, rows):
    model, processor = tiny_vlm.load_vlm(folder), tiny_vlm.load_processor(folder)
    errors = []
    for (text, images), row in zip(cases, rows, strict=True):
        (output,) = row["outputs"]
        ids, scores = tiny_vlm.reference_scores(model, processor, text, images, output["token_ids"])
        assert row["prompt_token_ids"] == ids
        ours = torch.tensor(row["prompt_logprobs"][1:] + output["token_logprobs"])
        errors.append((ours - scores).abs().max())
    return torch.stack(errors).max()


@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
def test_a_tiny_model_matches_transformers(model_type, tmp_path):
    tiny_vlm.save_vlm(tmp_path, model_type)
    for kernel_set in KERNEL_SETS:
        rows = generate(ROWS, "-m", tmp_path, *SCORED, *SAMPLED, env=using(kernel_set))
        worst = largest_error(tmp_path, CASES, rows)
        print(f"tiny {model_type}, {kernel_set}: largest error {worst:.1e}")
        assert worst < 1e-4


def drawing(width, height):
    image = Image.new("RGB", (width, height), "white")
    side = min(width, height)
    ImageDraw.Draw(image).ellipse([side // 8, side // 8, side * 7 // 8, side * 7 // 8], fill="red")
    return image


@pytest.mark.long
@pytest.mark.parametrize("size", [(640, 427), (200, 900)])
def test_the_trained_model_matches_transformers(size):
    files = ["*.json", "merges.txt", "model.safetensors"]
    folder, image = snapshot_download(tiny_vlm.TRAINED_VLM, allow_patterns=files), drawing(*size)
    parts = [{"type": "image"}, {"type": "text", "text": "What colour is the circle?"}]
    messages = [{"role": "user", "content": parts}]
    row = {"messages": messages, "images": [data_url(image)], "temperature": 0, "max_tokens": 8}
    (row,) = generate([row], "-m", folder, *SCORED, timeout=900)
    processor = tiny_vlm.load_processor(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    worst = largest_error(folder, [(text, [image])], [row])
    print(f"{len(row['prompt_token_ids'])} tokens of the trained model: largest error {worst:.1e}")
    assert worst < 1e-3
    assert "red" in row["outputs"][0]["text"].lower()


LAYOUTS = [
    Layout(threads=2, batch=1, prefix_cache=False),
    Layout(threads=3, chunk=7, eager=True),
    Layout(tp=2, cramped=True),
    Layout(tp=3, chunk=50, platform="strict"),
    Layout(tp=4, speculation="ngram", drafts=2),
    Layout(tp=2, dp=2, chunk=20, cramped=True),
]
# These make their encoder at the start, the second in its first stage alone.
COMMITTED = [Layout(chunk=50, platform="strict:device", pp=pp) for pp in (1, 2)]


@pytest.mark.parametrize(
    ("dtype", "flags", "layouts"),
    [
        ("bfloat16", [], [*(LAYOUTS if LONG else LAYOUTS[1:4]), *COMMITTED]),
        pytest.param("float32", [], LAYOUTS, marks=pytest.mark.long),
        pytest.param("bfloat16", ["--quantization=int8"], LAYOUTS, marks=pytest.mark.long),
    ],
)
def test_the_same_bits_on_every_layout(vlm, dtype, flags, layouts, tmp_path):
    text_only = {"prompt": "ab" * 20, "logit_bias": {"79": 5, "80": 5}}
    rows = [
        row | {"n": 1 + turn % 3, "max_tokens": 30, "ignore_eos": True, "logprobs": 1}
        for row in [*ROWS, text_only]
        for turn in range(4 if LONG else 2)
    ]
    rows[3]["prompt_logprobs"] = 0
    check_layouts(vlm, dtype, BEST_KERNEL_SET, layouts, tmp_path, rows, flags)


def test_an_image_is_encoded_once_for_all_samples(vlm, tmp_path):
    flags = ["-m", vlm, "-n", 8, "--max-tokens", 4, "--no-enable-prefix-caching"]
    _, stats = generate_with_stats([ROWS[3]], tmp_path, *flags, "--max-num-batched-tokens", 5)
    assert stats["encoded_tiles"] == 3 * 3 + 1


def test_the_prefix_cache_tells_images_apart(vlm, tmp_path):
    first = random_image(126, 126)
    second = first.copy()
    second.putpixel((125, 125), (0, 255, 0))
    rows = [{"prompt": "<image>?", "images": [data_url(image)]} for image in (first, second, first)]
    flags = ["-m", vlm, "--temperature", 0, "--max-tokens", 4, "--logprobs", 0, "--max-num-seqs", 1]
    cached, stats = generate_with_stats(rows, tmp_path, *flags)
    assert cached == generate(rows, *flags, "--no-enable-prefix-caching")
    assert cached[0]["outputs"] == cached[2]["outputs"] != cached[1]["outputs"]
    assert stats["cached_tokens"] >= 96 and stats["encoded_tiles"] < 25


def test_scoring_a_rollout_gives_its_logprobs_even_if_it_sampled_a_placeholder(vlm):
    row = ROWS[5] | {"logit_bias": {str(IMAGE_TOKEN): 4}, "ignore_eos": True, "max_tokens": 40}
    (sampled,) = generate([row], "-m", vlm, *SCORED)
    (output,) = sampled["outputs"]
    assert IMAGE_TOKEN in output["token_ids"]
    ids = sampled["prompt_token_ids"] + output["token_ids"]
    row = {"prompt_token_ids": ids, "images": row["images"], "max_tokens": 0}
    (scored,) = generate([row], "-m", vlm, *SCORED, "--tp", 2)
    assert scored["prompt_logprobs"] == sampled["prompt_logprobs"] + output["token_logprobs"]


def test_the_command_line_and_each_kind_of_row_agree(vlm, tmp_path):
    path = tmp_path / "photo.png"
    path.write_bytes(saved(random_image(60, 30)))
    question = {"type": "text", "text": "Why?"}
    by_url = {"type": "image_url", "image_url": {"url": path.as_uri()}}
    rows = [
        {"prompt": "Why?", "images": [str(path)]},
        {"prompt": "<image>Why?", "images": str(path)},
        {"messages": [{"role": "user", "content": [by_url, question]}]},
        {"messages": [{"role": "user", "content": "<image>Why?"}], "images": [str(path)]},
    ]
    flags = ["-m", vlm, "--chat", "--temperature", 0, "--max-tokens", 5, "--logprobs", 0]
    flags += ["--allowed-local-media-path", tmp_path]
    one_off = json.loads(lockstep("generate", *flags, "--image", path, "Why?").stdout)
    assert IMAGE_TOKEN in one_off["prompt_token_ids"]
    assert [row | {"index": 0} for row in generate(rows, *flags)] == [one_off] * len(rows)


def test_resuming_notices_a_changed_image(vlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = [{"type": "image", "path": "b.png"}, {"type": "text", "text": "Why?"}]
    rows = [{"prompt": "<image>?", "images": [{"bytes": None, "path": "a.png"}]}]
    rows += [{"messages": [{"role": "user", "content": parts}]}, {"prompt": "Why?"}]
    job = ["generate", "-m", vlm, "-i", "-", "-o", "out", "--resume", *SAMPLED]
    for name in "ab":
        random_image(40, 30).save(f"{name}.png")
    lockstep(*job, input=to_jsonl(rows))
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "out").write_bytes(whole[:-10])
    for line, name in enumerate("ab", 1):
        random_image(40, 30, seed=1).save(f"{name}.png")
        refusal = lockstep(*job, input=to_jsonl(rows), status=2).stderr
        assert f"an image of line {line} is not what it was" in refusal
        (tmp_path / f"{name}.png").unlink()
        assert "cannot be checked" in lockstep(*job, input=to_jsonl(rows), status=2).stderr
        random_image(40, 30).save(f"{name}.png", compress_level=0)  # Only its pixels count.
    lockstep(*job, input=to_jsonl(rows))
    assert (tmp_path / "out").read_bytes() == whole


def test_each_failure_costs_only_its_row(vlm, tmp_path):
    good = ROWS[1]["images"][0]
    (tmp_path / "cut.jpg").write_bytes(saved(random_image(60, 60), "JPEG")[:900])
    (tmp_path / "huge.png").write_bytes(saved(Image.new("1", (10_000, 9000))))
    causes = [
        ([str(tmp_path / "cut.jpg")], "image 1: it is a broken JPEG: the file is truncated"),
        ([str(tmp_path / "huge.png")], "image 1: it has 10000 x 9000 pixels; the limit is"),
        (["missing.png"], "image 1: cannot open missing.png"),
        ([good, good], "1 <image> placeholder, but the request has 2 images"),
        ([], "1 <image> placeholder, but the request has 0 images"),
        ([3], "images: expected a string, not 3"),
    ]
    rows = [ROWS[1] | changes for images, _ in causes for changes in ({}, {"images": images})]
    flags = ["-m", vlm, "--temperature", 0, "--max-tokens", 3]
    flags += ["--allowed-local-media-path", tmp_path]
    (alone,), mixed = generate(rows[:1], *flags), generate(rows, *flags, "--tp", 2, status=1)
    assert [row["outputs"] for row in mixed[::2]] == [alone["outputs"]] * len(causes)
    for row, (_, cause) in zip(mixed[1::2], causes, strict=True):
        assert cause in row["error"]
