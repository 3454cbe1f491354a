"""Resizing against Pillow, and tiles and prompts against transformers' processor."""

import json
import random

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from numpy.testing import assert_array_equal
from support import tiny_vlm
from support.image_files import data_url, in_base64, saved
from support.paths import LONG
from support.tiny_vlm import IMAGE_TOKEN, TILE, random_image

from lockstep import ImageProcessor


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processor")
    return folder, tiny_vlm.save_processor(folder)


def test_resizing_equals_pillows(ours):
    draw = random.Random(3)
    for _ in range(3000 if LONG else 200):
        lengths = [draw.choice((1, 32, draw.randint(2, 9), draw.randint(10, 300))) for _ in "1234"]
        image, (width, height) = random_image(*lengths[:2]), lengths[2:]
        filter = draw.randint(1, 3)
        pixels = ours.pixels("resize", saved(image), width=width, height=height, filter=filter)
        assert_array_equal(pixels, image.resize((width, height), filter), f"{lengths}, {filter}")


def check(ours, folder, processor, sizes, text=None):
    images = [random_image(*size) for size in sizes]
    text = text or "Look: " + "<image> and\n" * len(images)
    expected = processor(text=text, images=[images], return_tensors="np")
    ids = expected["input_ids"][0]
    references = [data_url(image) for image in images]
    placed = ours.place(folder, processor.tokenizer.encode(text), references)
    assert placed["ids"] == ids.tolist(), sizes

    slots = np.flatnonzero(ids == processor.image_token_id)
    assert placed["positions"] == slots[:: processor.image_seq_len].tolist()
    pixel_values = expected["pixel_values"][0].transpose(0, 2, 3, 1)
    table = np.array(placed["table"], np.float32)
    assert_array_equal(table[[0, 1, 2], placed["tiles"].reshape(pixel_values.shape)], pixel_values)
    return placed["ids"], references


def test_sizes_of_all_proportions(ours, tiny):
    draw = random.Random(5)
    edges = [(1, 1), (1, 5000), (5000, 1), (TILE, TILE), (3 * TILE, TILE), (126, 43), (85, 126)]
    drawn = [(draw.randint(1, 400), draw.randint(1, 400)) for _ in range(1000 if LONG else 30)]
    for size in edges + drawn:
        check(ours, *tiny, [size])


@pytest.mark.parametrize(
    "changes",
    [
        {"do_image_splitting": False},
        {"do_resize": False},
        {"size": {"longest_edge": 100}},
        {"size": {"longest_edge": TILE}},
        {"size": {"height": 50, "width": 90}},
        pytest.param(
            {"size": {"longest_edge": 5000}, "do_image_splitting": False}, marks=pytest.mark.long
        ),
        {"resample": 2, "do_normalize": False},
        {"resample": 3, "image_mean": 0.1, "rescale_factor": 0.003},
        {"do_rescale": False},
    ],
    ids=str,
)
def test_the_processors_settings(ours, tmp_path, changes):
    processor = tiny_vlm.save_processor(tmp_path, **changes)
    check(ours, tmp_path, processor, [(200, 31), (17, 40), (61, 93)])


def test_whole_numbers_may_have_a_point(ours, tmp_path):
    processor = tiny_vlm.save_processor(tmp_path)
    path = tmp_path / "processor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    check(ours, tmp_path, processor, [(200, 31)])


def test_the_trained_models_processor(ours):
    folder = snapshot_download(tiny_vlm.TRAINED_VLM, allow_patterns=["*.json", "merges.txt"])
    processor = tiny_vlm.load_processor(folder)
    check(ours, folder, processor, [(640, 427), (300, 2500)], "User:<image><image>\n\nWhat's this?")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"resample": 0}, "resample must be 1"),
        ({"max_image_size": {"longest_edge": 0}}, "max_image_size.longest_edge must be a whole"),
        ({"size": {"shortest_edge": 9}}, "size.width must be"),
        ({"image_std": [1, 0, 1]}, "image_std must not be 0"),
        ({"image_std": [1, None, 1]}, "image_std must be one number or three"),
        ({"image_mean": [1, 2]}, "image_mean must be one number or three"),
    ],
)
def test_a_bad_config_is_refused(ours, tmp_path, changes, cause):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(tiny_vlm.PROCESSOR | changes))
    with pytest.raises(ours.Error, match=f"cannot load the image processor in .*{cause}"):
        ours.place(tmp_path, [], [])


def test_ids_that_are_expanded_already(ours, tiny):
    folder, _ = tiny
    ids, (wide, tall) = check(ours, *tiny, [(120, 50), (50, 120)])
    once = ours.place(folder, ids, [wide, tall])
    assert once["ids"] == ids
    sampled = ours.place(folder, [*ids, 30, IMAGE_TOKEN], [wide, tall])
    assert sampled["positions"] == once["positions"] and len(once["positions"]) == 14

    for images, cause in [
        ([tall, wide], "image 1: .* expanded already, but not for its 7 tiles"),
        ([wide, tall, tall], "image 3: .* expanded already"),
        ([wide], "expanded for more than the request's 1 image"),
        ([], "126 <image> placeholders, but the request has 0 images"),
    ]:
        with pytest.raises(ours.Error, match=cause):
            ours.place(folder, ids, images)


def test_errors_name_the_image_or_the_counts(ours, tiny):
    folder, _ = tiny
    good, two = data_url(random_image(9, 9)), [IMAGE_TOKEN] * 2
    with pytest.raises(ours.Error, match="2 <image> placeholders, but the request has 1 image$"):
        ours.place(folder, two, [good])
    with pytest.raises(ours.Error, match="image 2: cannot open nowhere.png"):
        ours.place(folder, two, [good, "nowhere.png"])
    with pytest.raises(ours.Error, match="image 2: .* take 180 tokens; max_model_len is 100"):
        ours.place(folder, two, [good, good], max_model_len=100)


def test_the_hash_is_of_the_size_and_pixels(ours, tiny):
    image = random_image(12, 6)
    touched = image.copy()
    touched.putpixel((11, 5), (1, 2, 3))
    reshaped = tiny_vlm.Image.frombytes("RGB", (6, 12), image.tobytes())
    references = [in_base64(saved(image, "WEBP", lossless=True))]
    references += map(data_url, [image, touched, reshaped])
    hashes = ours.place(tiny[0], [IMAGE_TOKEN] * 4, references)["hashes"]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


def test_a_trainer_gets_the_engines_pixels(tiny):
    folder, processor = tiny
    clear = random_image(70, 33).convert("RGBA")
    clear.putalpha(random_image(70, 33, seed=1).getchannel(0))
    images = [clear, random_image(20, 50)]
    wanted = processor(text="<image><image>", images=[images], return_tensors="np")["pixel_values"]
    for forms in (images, [saved(image) for image in images]):
        assert_array_equal(ImageProcessor(folder).pixel_values(forms), wanted[0])
