"""Images through LLM."""

import io
import re

import numpy as np
import pytest
import torch
from PIL import Image
from support import tiny_adapters, tiny_vlm
from support.image_files import data_url, in_base64, saved, serving
from support.llm import PROMPTS, scores
from support.tiny_vlm import IMAGE_TOKEN, random_image

import lockstep
from lockstep import LLM, InvalidArgument, SamplingParams

PARAMS = SamplingParams(
    seed=7, max_tokens=4, ignore_eos=True, logprobs=0, logit_bias={IMAGE_TOKEN: -100}
)
PHOTO = random_image(70, 33)
CLEAR = Image.merge("RGBA", [*PHOTO.split(), random_image(70, 33, seed=1).getchannel(0)])


@pytest.fixture(scope="module")
def viewer(vlm, tmp_path_factory):
    allowed = {
        "allowed_local_media_path": tmp_path_factory.getbasetemp(),
        "allowed_media_domains": ["127.0.0.1"],
    }
    with LLM(vlm, tensor_parallel_size=2, limit_mm_per_prompt={"image": 4}, **allowed) as llm:
        yield llm


def about(image, text="<image>What?"):
    return {"prompt": text, "multi_modal_data": {"image": image}}


def answers(llm, images, **options):
    outputs = llm.generate([about(image) for image in images], PARAMS, use_tqdm=False, **options)
    return [scores(output.outputs[0]) for output in outputs]


def test_every_form_of_an_image_gives_the_same_bits(viewer, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    content, pixels, path = saved(PHOTO), np.array(PHOTO), tmp_path / "photo.png"
    path.write_bytes(content)
    with serving({"/photo": content}) as server:
        forms = [PHOTO, [PHOTO], path, str(path), f"{server}/photo", content, bytearray(content)]
        forms += [in_base64(content), data_url(PHOTO), pixels, pixels[None], pixels / 255]
        forms += [pixels.astype("uint16") * 257, torch.from_numpy(pixels).permute(2, 0, 1)]
        forms += [{"bytes": content, "path": "gone.png"}, {"bytes": None, "path": str(path)}]
        other, *found = answers(viewer, [PHOTO.rotate(180), *forms])
    assert found == [found[0]] * len(forms) and other != found[0]


def test_a_pil_image_or_array_gives_what_its_file_gives(viewer):
    turned = Image.Exif()
    turned[0x112] = 6
    deep = np.random.default_rng(0).integers(0, 65536, (33, 70), dtype="uint16")
    as_arrays = [CLEAR, PHOTO.convert("L"), Image.fromarray(deep)]
    files = [*map(saved, as_arrays), saved(CLEAR.quantize(9)), saved(CLEAR.convert("LA"))]
    files += [saved(PHOTO.convert("CMYK"), "JPEG"), saved(PHOTO, "JPEG", exif=turned)]
    wanted = answers(viewer, files)
    assert answers(viewer, [Image.open(io.BytesIO(file)) for file in files]) == wanted
    assert answers(viewer, map(np.asarray, as_arrays)) == wanted[:3]


def test_chat_matches_the_processors_template(viewer, vlm):
    images = [PHOTO, random_image(20, 50), random_image(9, 9)]

    def conversation(first, second, third):
        return [
            {"role": "user", "content": [first, {"type": "text", "text": "or"}, second]},
            {"role": "assistant", "content": "Both."},
            {"role": "user", "content": [third]},
        ]

    messages = conversation(
        {"type": "image_pil", "image_pil": images[0]},
        {"type": "image_url", "image_url": {"url": data_url(images[1])}},
        {"type": "image", "image": np.asarray(images[2])},
    )
    (output,) = viewer.chat(messages, PARAMS)
    processor = tiny_vlm.load_processor(vlm)
    bare = conversation(*[{"type": "image"}] * 3)
    text = processor.apply_chat_template(bare, add_generation_prompt=True)
    ids = processor(text=text, images=[images])["input_ids"][0]
    assert (output.prompt, output.prompt_token_ids) == (text, ids)
    data = {"multi_modal_data": {"image": images}}
    as_ids = [data | {"prompt_token_ids": given} for given in (ids, viewer.tokenize(text))]
    for same in viewer.generate([about(images, text), *as_ids], PARAMS):
        assert scores(same.outputs[0]) == scores(output.outputs[0])


BAD_IMAGES = [
    (b"not an image", "image 1: it is not a PNG"),
    (Image.open(io.BytesIO(saved(PHOTO)[:500])), "image 1: PIL cannot decode it"),
    (3.5, "image 1: it is a float"),
    (np.zeros((5, 5, 2), "uint8"), r"its shape is \[5, 5, 2\]"),
    (np.full((5, 5, 3), 255.0), "floats from 0 to 1"),
    (np.zeros((0, 5, 3), "uint8"), "it is empty"),
    (np.broadcast_to(np.uint8(0), (10**5, 10**5)), "100000 x 100000 pixels; the limit is"),
    ([PHOTO, PHOTO], "1 <image> placeholder, but the request has 2 images"),
]


def test_a_bad_image_raises_or_fails_alone(viewer):
    (wanted,) = answers(viewer, [PHOTO])
    for image, cause in BAD_IMAGES:
        with pytest.raises(InvalidArgument, match=f"request 1: .*{cause}"):
            answers(viewer, [PHOTO, image])
    prompts = [about(image) for bad, _ in BAD_IMAGES for image in (bad, PHOTO)]
    outputs = viewer.generate(prompts, PARAMS, return_errors=True)
    for bad, good, (_, cause) in zip(outputs[::2], outputs[1::2], BAD_IMAGES, strict=True):
        assert bad.outputs == [] and re.search(cause, bad.error)
        assert (good.error, scores(good.outputs[0])) == (None, wanted)
    with pytest.raises(InvalidArgument, match="multi_modal_data must be"):
        viewer.generate({"prompt": "Hi", "multi_modal_data": {"video": []}})


def test_a_text_model_refuses_images(llm):
    with pytest.raises(InvalidArgument, match="is a text model"):
        llm.generate({"prompt_token_ids": PROMPTS[0], "multi_modal_data": {"image": PHOTO}})


def test_the_encoders_weights_update_like_any_others(vlm, tmp_path):
    state = tiny_vlm.save_vlm(tmp_path, seed=1).state_dict()
    vision = {name: value for name, value in state.items() if "vision_model" in name}
    with LLM(tmp_path) as fresh:
        wanted = answers(fresh, [PHOTO])
    with LLM(vlm, tensor_parallel_size=3) as llm:
        before = answers(llm, [PHOTO])
        llm.update_weights({name: state[name] for name in state.keys() - vision.keys()})
        assert before != answers(llm, [PHOTO]) != wanted
        llm.update_weights(vision)
        assert answers(llm, [PHOTO]) == wanted
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(iter(state.items()))
        assert answers(llm, [PHOTO]) == wanted
        assert llm.weights_digest() == lockstep.digest(state)


def test_an_adapter_on_the_encoder_matches_peft(vlm):
    adapted = tiny_adapters.adapt(tiny_vlm.load_vlm(vlm), r=5, target_modules="all-linear")
    with LLM(vlm, dtype="float32", tensor_parallel_size=2) as llm:
        llm.update_adapter("x", adapted.state_dict(), adapted.peft_config["default"])
        base, found = answers(llm, [PHOTO, PHOTO], lora_request=[None, "x"])
        assert answers(llm, [PHOTO]) == [base]
    tokens, values = zip(*found, strict=True)
    processor = tiny_vlm.load_processor(vlm)
    _, wanted = tiny_vlm.reference_scores(adapted, processor, "<image>What?", [PHOTO], tokens)
    assert (wanted[-4:] - torch.tensor(values)).abs().max() < 1e-4


def test_a_later_turn_adds_an_image_to_its_exact_prefix(viewer):
    def showing(image):
        return {"role": "user", "content": [{"type": "image", "image": image}]}

    chat = [showing(PHOTO), {"role": "assistant", "content": "Yes"}, showing(PHOTO.rotate(180))]
    (whole,) = viewer.chat(chat, PARAMS, use_tqdm=False)
    end = tiny_vlm.SPECIAL_TOKENS.index("<end_of_utterance>")
    ends = [place for place, token in enumerate(whole.prompt_token_ids) if token == end]
    prefix = whole.prompt_token_ids[: ends[1]]
    (exact,) = viewer.chat(chat, PARAMS, use_tqdm=False, required_prefix_token_ids=prefix)
    assert exact.prompt_token_ids == whole.prompt_token_ids
    assert scores(exact.outputs[0]) == scores(whole.outputs[0])
