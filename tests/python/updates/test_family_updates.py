"""Updates and sleep in the families that have tensors, or caches, of other kinds."""

import pytest
from support import tiny_models
from support.llm import bits
from support.paths import LONG

from lockstep import LLM, InvalidArgument, digest

FAMILIES = ["gemma3", "gpt-oss", "phi3", "qwen3-next", "qwen3.5"]


@pytest.mark.parametrize("name", tiny_models.CONFIGS if LONG else FAMILIES)
def test_an_update_in_sleep_equals_starting_from_there(name, tiny, tmp_path):
    model = tiny_models.make_model(name)
    tiny_models.randomize(model)
    model.save_pretrained(tmp_path)
    with LLM(tmp_path) as llm:
        expected = bits(llm)
    with LLM(tiny(name), tensor_parallel_size=3) as llm:
        assert bits(llm) != expected
        llm.sleep(level=2)
        llm.update_weights(model.state_dict())
        llm.wake_up()
        assert (llm.weights_digest(), bits(llm)) == (digest(model.state_dict()), expected)


def test_experts_in_the_other_layout_are_refused(tiny):
    name = "model.layers.0.mlp.experts.down_proj"
    turned = tiny_models.make_model("gpt-oss").state_dict()[name].mT
    with LLM(tiny("gpt-oss")) as llm, pytest.raises(InvalidArgument, match="the model's is"):
        llm.update_weights({name: turned})
