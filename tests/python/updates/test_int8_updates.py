"""An int8 engine quantises every update as it does a checkpoint."""

import pytest
from support.llm import bits

from lockstep import LLM, digest


@pytest.mark.parametrize("names", [("a", "b"), ("moe_a", "moe_b")], ids=["dense", "experts"])
def test_updating_equals_starting_from_there(names, request):
    old, new = map(request.getfixturevalue, names)
    with LLM(new.folder, quantization="int8") as llm:
        expected = bits(llm), llm.weights_digest()
    assert expected[0] != new.bits
    assert expected[1] == digest(new.tensors, quantization="int8") != new.digest

    with LLM(old.folder, quantization="int8", tensor_parallel_size=3) as llm:
        assert llm.weights_digest() == digest(old.tensors, quantization="int8")
        llm.update_weights(new.tensors)
        assert (bits(llm), llm.weights_digest()) == expected
