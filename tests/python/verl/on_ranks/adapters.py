"""LoRA adapters, on one engine over all ranks and on one engine for each."""

import pytest
import torch.distributed as dist
from peft import PeftModel
from support import trainer
from support.trainer import PROMPTS, folder, load_model, start
from torch.distributed.fsdp import fully_shard

from lockstep import InvalidArgument

WORLD = trainer.make_mesh()
ALONE = trainer.make_mesh(dp=WORLD.size(), tp=1)["tp"]
IS_LAST = dist.get_rank() == WORLD.size() - 1
FIRST, SECOND = folder("attention"), folder("all-linear")


def bits(engine, lora_path):
    params = {"sampling_seed": 7, "max_new_tokens": 6, "ignore_eos": True}
    replies = engine.generate(None, params, PROMPTS, return_logprob=True, lora_path=lora_path)
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


@pytest.fixture(scope="module")
def wanted():
    with start(ALONE, lora_paths={"first": FIRST, "second": SECOND}) as engine:
        found = {name: bits(engine, name) for name in (None, "first", "second")}
    assert found[None] != found["first"] != found["second"] != found[None]
    return found


def test_sglangs_ways_to_name_and_load_them(wanted):
    options = {"enable_lora": True, "max_loras_per_batch": 1, "max_lora_rank": 64}
    with start(WORLD, lora_paths=[f"first={FIRST}", str(SECOND)], **options) as engine:
        assert bits(engine, "first") == bits(engine, str(FIRST)) == wanted["first"]
        assert bits(engine, [None, str(SECOND)]) == [wanted[None][0], wanted["second"][1]]
        assert engine.load_lora_adapter("first", SECOND) == 2
        reply = engine.generate(input_ids=PROMPTS[0], lora_path="first")
        assert reply["meta_info"]["adapter_version"] == 2
        assert bits(engine, "first") == wanted["second"]

        with pytest.raises(InvalidArgument, match="different arguments"):
            engine.load_lora_adapter("first", FIRST if IS_LAST else SECOND)
        engine.unload_lora_adapter("first")
        assert list(engine.adapters()) == [str(SECOND)]
        with pytest.raises(InvalidArgument, match="first"):
            bits(engine, "first")


@pytest.mark.parametrize("mesh", [WORLD, ALONE], ids=["one engine", "an engine on each rank"])
def test_a_sharded_peft_model(wanted, mesh):
    model = PeftModel.from_pretrained(load_model(), SECOND, is_trainable=True)
    state, config = fully_shard(model, mesh=WORLD).state_dict(), model.peft_config["default"]
    with start(mesh) as engine:
        engine.release_memory_occupation(["kv_cache"])
        assert engine.load_lora_adapter_from_tensors("mine", state, config) == 1
        engine.resume_memory_occupation()
        assert bits(engine, "mine") == wanted["second"]

        spoiled = {
            name: value * float("nan") if IS_LAST else value for name, value in state.items()
        }
        other_config = config.to_dict() | {"lora_alpha": 1 if IS_LAST else 2}
        with pytest.raises(InvalidArgument, match="NaN"):
            engine.load_lora_adapter_from_tensors("mine", spoiled, config)
        with pytest.raises(InvalidArgument, match="different calls"):
            engine.load_lora_adapter_from_tensors("mine", state, other_config)
        with pytest.raises(InvalidArgument, match="must be a LoraConfig"):
            engine.load_lora_adapter_from_tensors("mine", state, None if IS_LAST else config)
        assert bits(engine, "mine") == wanted["second"]
