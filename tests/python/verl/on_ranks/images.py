"""image_data in SGLang's shapes, and the encoder's weights from shards."""

import numpy as np
import pytest
from support import tiny_vlm, trainer
from support.image_files import data_url, saved
from support.trainer import folder, start
from torch.distributed.fsdp import fully_shard

from lockstep import InvalidArgument

WORLD = trainer.make_mesh()
WIDE, TALL = tiny_vlm.random_image(70, 33), tiny_vlm.random_image(20, 50)
ONE, TWO = "<image>?", "<image> or <image>?"
PARAMS = {"sampling_seed": 7, "max_new_tokens": 4, "ignore_eos": True}


def bits(engine, prompt, image_data):
    replies = engine.generate(prompt, PARAMS, image_data=image_data, return_logprob=True)
    replies = replies if isinstance(prompt, list) else [replies]
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


@pytest.fixture(scope="module")
def engine():
    with start(WORLD, "vlm", load_format="dummy") as engine:
        model = fully_shard(tiny_vlm.load_vlm(folder("vlm")), mesh=WORLD)
        engine.update_weights_from_tensor(model.state_dict())
        yield engine


def test_each_shape_gives_the_bits_of_one_rank_from_disk(engine):
    with start(trainer.make_mesh(dp=WORLD.size(), tp=1)["tp"], "vlm") as alone:
        assert alone.weights_digest() == engine.weights_digest()
        wide, tall, both, text = bits(alone, [ONE, ONE, TWO, "?"], [WIDE, TALL, [WIDE, TALL], None])
    assert wide != tall
    assert bits(engine, ONE, np.asarray(WIDE)) == bits(engine, ONE, [saved(WIDE)]) == [wide]
    assert bits(engine, TWO, [WIDE, TALL]) == bits(engine, TWO, [[WIDE, TALL]]) == [both]
    assert bits(engine, [ONE, ONE], data_url(TALL)) == [tall, tall]
    assert bits(engine, [ONE, "?"], [[{"url": data_url(WIDE)}], []]) == [wide, text]
    with pytest.raises(InvalidArgument, match="image_data: there are 1 items for 2 prompts"):
        bits(engine, [ONE, ONE], [WIDE])


def test_positions_count_in_the_expanded_prompt(engine):
    ids = tiny_vlm.load_processor(folder("vlm"))(text=ONE, images=[WIDE])["input_ids"][0]

    def scored(start, **prompt):
        options = {"image_data": WIDE, "return_logprob": True, "logprob_start_len": start}
        meta_info = engine.generate(sampling_params=PARAMS, **prompt, **options)["meta_info"]
        assert meta_info["prompt_tokens"] == len(ids)
        return meta_info["input_token_logprobs"]

    whole = scored(0, input_ids=ids)
    assert [token for _, token, _ in whole] == ids
    assert scored(30, prompt=ONE) == [(None, ids[30], None), *whole[31:]]
    assert scored(None, prompt=ONE) == scored(len(ids) - 1, prompt=ONE) == [(None, ids[-1], None)]


def test_a_path_outside_the_working_directory_is_refused(engine):
    with pytest.raises(InvalidArgument, match="leads outside the folders"):
        engine.generate(ONE, image_data="../photo.png")


def test_a_broken_image_raises_or_fails_alone(engine):
    images = [b"broken", WIDE]
    with pytest.raises(InvalidArgument, match="request 0: image 1: it is not a PNG"):
        engine.generate([ONE, ONE], image_data=images)
    replies = engine.generate([ONE, ONE], PARAMS | {"n": 2}, image_data=images, return_errors=True)
    reasons = [reply["meta_info"]["finish_reason"] for reply in replies]
    assert [reason["type"] for reason in reasons] == ["abort", "abort", "length", "length"]
    assert "not a PNG" in reasons[1]["message"]
