"""Python's view of the tables in src/fields."""

import dataclasses
import re
from pathlib import Path

from lockstep import SamplingParams, _core
from lockstep._convert.options import engine_options, field_names

ROOT = Path(__file__).parents[2]


def test_the_dataclass_has_each_sampling_field_with_its_default():
    model = ROOT / "tests/cli/version_0_1_0/model"
    engine = _core.Engine(engine_options(model=model, load_format="dummy", threads=1))
    table = _core.default_sampling_fields(engine, False)
    engine.shutdown()
    ours = dataclasses.asdict(SamplingParams())
    del ours["detokenize"], ours["logits_processors"]  # These never reach the engine.
    del ours["output_kind"]  # Nor does this.
    del ours["return_routed_experts"], ours["return_sampling_mask"]  # A batch file has neither.
    assert ours == {name: None if value in ([], {}) else value for name, value in table.items()}


def test_each_option_on_the_reference_page_is_a_keyword():
    page = (ROOT / "docs/reference/options.md").read_text()
    names = re.findall(r"^\| `(\w+)` \|", page[: page.index("## Sampling fields")], re.M)
    defaults = _core.EngineOptions()
    assert sorted([*names, "rendezvous"]) == sorted(field_names(defaults))
    given = {name: getattr(defaults, name) for name in names}
    options = engine_options(**given)
    assert {name: getattr(options, name) for name in names} == given


def test_aliases_and_the_names_of_enums():
    options = engine_options(tp=2, dp=3, etp=4, quantization="int8", generation_config="vllm")
    assert options.tensor_parallel_size == 2 and options.data_parallel_size == 3
    assert options.expert_tensor_parallel_size == 4
    assert (options.quantization, options.generation_config) == ("int8", "neutral")
