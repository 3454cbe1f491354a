"""Programs that use the Ray Data stage: `stages.py NAME MODEL FOLDER`. See test_data.py."""

import json
import os
import signal
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray.data.block import BlockAccessor
from support.processes import is_alive, wait_until
from support.ray_cluster import workers_under
from support.worded_model import save_worded_model

from lockstep import InvalidArgument, SamplingParams
from lockstep.integrations.ray import Generate

SAMPLING = {"n": 2, "max_tokens": 6, "logprobs": 1}


class Mortal(Generate):
    """The first actor that comes to its second batch is killed, with that batch computed."""

    def __init__(self, folder, **options):
        super().__init__(**options)
        self.folder, self.batches = Path(folder), 0
        state = {"workers": workers_under(os.getpid()), "time": self._options.chat_template_time}
        (self.folder / f"actor{os.getpid()}.json").write_text(json.dumps(state))

    def __call__(self, batch):
        results = super().__call__(batch)
        self.batches += 1
        if self.batches == 2 and not (self.folder / "killed").exists():
            (self.folder / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return results


def killed_actor(model, folder, batch_format, replicas):
    ray.init()
    options = {"folder": folder, "model": model, "tp": 2, "seed": 7, "sampling_params": SAMPLING}
    ray.data.read_parquet(folder / "rows", override_num_blocks=6).map_batches(
        Mortal,
        fn_constructor_kwargs=options,
        batch_size=4,
        batch_format=batch_format,
        compute=ray.data.ActorPoolStrategy(size=int(replicas)),
        num_cpus=2,
    ).write_parquet(folder / "results")
    actors = [json.loads(path.read_text()) for path in folder.glob("actor*.json")]
    assert (folder / "killed").exists() and len({actor["time"] for actor in actors}) == 1
    assert all(len(actor["workers"]) == 1 for actor in actors)
    wait_until(lambda: not any(is_alive(actor["workers"][0]) for actor in actors))


def changed_model(model, folder):
    """The folder is saved over before the actor comes back."""
    ray.init()
    own = folder / "model"
    own.mkdir()
    save_worded_model(own, model)

    class Overwriting(Mortal):
        def __call__(self, batch):
            if self.batches == 1:
                save_worded_model(own, model, seed=1)
            return super().__call__(batch)

    rows = ray.data.read_parquet(folder / "rows", override_num_blocks=6)
    stage = {"batch_size": 4, "compute": ray.data.ActorPoolStrategy(size=1), "num_cpus": 1}
    options = {"folder": folder, "model": own, "sampling_params": SAMPLING}
    with pytest.raises(Exception, match="digest of the weights is .* the stage's first had"):
        rows.map_batches(Overwriting, fn_constructor_kwargs=options, **stage).take_all()
    # Another run may have other weights.
    del options["folder"]
    assert len(rows.map_batches(Generate, fn_constructor_kwargs=options, **stage).take_all()) > 0


def as_numpy(table):
    return BlockAccessor.for_block(table).to_batch_format("numpy")


def one_by_one(model, folder):
    """With no cluster. Each row alone has the most nulls that a batch can have."""
    table = pq.read_table(folder / "rows")
    stage = Generate(model, tp=2, seed=7, sampling_params=SAMPLING)
    for name, convert in ("pyarrow", lambda batch: batch), ("numpy", as_numpy):
        whole = stage(convert(table))
        parts = [stage(convert(table.slice(index, 1))) for index in range(len(table))]
        assert pa.concat_tables([stage(convert(table.slice(0, 0))), *parts]) == whole
        pq.write_table(whole, folder / f"{name}.parquet")
        os.kill(*workers_under(os.getpid()), signal.SIGKILL)  # The stage starts its engine again.

    check_keys(model)
    check_structure(model)
    check_column_types(stage)
    check_refusals(model, stage, table)


def check_keys(model):
    stage = Generate(model, key="name", prompt_key="q", chat=True, keep_prompt=True)
    rows = [{"name": name, "q": "Hi", "id": 1, "n": 3} for name in ("a", "b", None, "a")]
    first, second, keyless, again = stage(pa.Table.from_pylist(rows)).to_pylist()
    assert first == again and first["outputs"] != second["outputs"] and len(first["outputs"]) == 1
    assert first["extra"] == {"q": "Hi", "id": 1, "n": 3}
    assert keyless["error"] == "the row has no name, from which its seed comes"

    stage = Generate(model, sampling_params=SamplingParams(max_tokens=3))
    seeds = pa.table({"id": [1, 2], "prompt": ["a", "a"], "seed": [2**60 + 1, None]})
    rounded, unseeded = stage(as_numpy(seeds)).to_pylist()
    assert "seed: numpy has rounded" in rounded["error"]
    assert stage(seeds).to_pylist()[1] == unseeded and len(unseeded["outputs"][0]["token_ids"]) == 3


def check_structure(model):
    choice = {"structured_outputs": {"choice": ["yes", "no"]}}
    rows = pa.table({"id": range(4), "prompt": ["a"] * 4})
    for sampling in choice, SamplingParams(**choice):
        outputs = Generate(model, sampling_params=sampling)(rows)["outputs"].to_pylist()
        assert {samples[0]["text"] for samples in outputs} <= {"yes", "no"}


def check_column_types(stage):
    """As other writers, and Ray's own stages, hand them over."""
    ids, texts, names = [[1, 2], [3, 4]], ["a", "b"], ["x", "y"]
    data = {
        "at": pa.array([10**18, None], pa.timestamp("ns")),
        "price": [Decimal("0.10"), None],
        "blob": [b"\xff", None],
    }
    kinds = {
        "prompt_token_ids": [
            pa.array(ids),
            pa.array(ids, pa.list_(pa.int32(), 2)),
            pa.array(ids, pa.large_list(pa.uint16())),
            BlockAccessor.batch_to_block({"ids": np.array(ids)})["ids"],
        ],
        "prompt": [pa.array(texts), pa.array(texts, pa.large_string())],
    }
    keys = [pa.array(names), pa.array(names).dictionary_encode(), pa.array(names, pa.string_view())]
    for name, columns in kinds.items():
        tables = [pa.table({"id": key, name: one} | data) for one in columns for key in keys]
        results = [stage(batch) for table in tables for batch in (table, as_numpy(table))]
        assert results[0]["outputs"].null_count == 0
        assert all(result["outputs"] == results[0]["outputs"] for result in results)
    assert results[0]["extra"].to_pylist() == pa.table(data).to_pylist()
    text = '{"at":"2001-09-09T01:46:40","price":0.10,"blob":"/w=="}'
    assert results[1]["extra"][0].as_py() == text


def check_refusals(model, stage, table):
    for batch, cause in (table.drop("id"), "key is 'id', but"), (table.to_pandas(), "DataFrame"):
        with pytest.raises(InvalidArgument, match=cause):
            stage(batch)
    for options, cause in [
        ({"sampling_params": {"seed": 1}}, "that of every row"),
        ({"sampling_params": {"temprature": 1}}, "temprature is no sampling field"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
        ({"sampling_params": SamplingParams(detokenize=False)}, "does not support detokenize"),
        ({"lora": "a"}, "which lora_modules lacks"),
        ({"key": "error"}, "a column of the output"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            Generate(model, **options)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:4]), *sys.argv[4:])
