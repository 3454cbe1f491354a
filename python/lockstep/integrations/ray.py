"""A stage for Ray Data that runs a data set's rows through replicas. See docs/guides/ray.md."""

import dataclasses
import datetime
import hashlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from lockstep import _core
from lockstep._convert.options import engine_options
from lockstep._convert.parquet import result_types, to_json, to_results
from lockstep._engine import batch as requests
from lockstep._engine.batch import Failure
from lockstep._ray.batches import Batch, open_batch
from lockstep._ray.placement import held_resources
from lockstep._ray.replicas import Accord
from lockstep.sampling_params import SamplingParams, to_core

__all__ = ["Generate"]

_logger = logging.getLogger(__name__)

Sampling = Mapping[str, Any] | SamplingParams

# The output has no column for what these would do.
_NOT_FOR_ROWS = ("logits_processors", "detokenize", "return_routed_experts", "return_sampling_mask")


def _check_sampling(sampling: Sampling) -> None:
    fields = sampling if isinstance(sampling, Mapping) else vars(sampling)
    if fields.get("seed") is not None:
        raise _core.InvalidArgument(
            "a seed in sampling_params would be that of every row; give seed= to the stage itself"
        )
    for field in dataclasses.fields(SamplingParams):
        if field.name in _NOT_FOR_ROWS and fields.get(field.name, field.default) != field.default:
            raise _core.InvalidArgument(f"the stage does not support {field.name}")


def _seed_index(name: str, key: object) -> int:
    """A whole number stands where `lockstep generate` has the row's index, for the same seed."""
    if key is None:
        raise ValueError(f"the row has no {name}, from which its seed comes")
    if isinstance(key, float):
        raise ValueError(f"{name}: a key cannot be the real number {key!r}")
    if isinstance(key, int):
        return key % 2**64
    return int.from_bytes(hashlib.sha256(to_json(key).encode()).digest()[:8], "little")


def _options_in_actor(keywords: Mapping[str, Any], accord: Accord) -> _core.EngineOptions:
    """Nothing that changes a result may be left to the moment at which a replica starts."""
    options = engine_options(**keywords)
    if options.seed is None:
        options.seed = 0
    if not options.chat_template_time:
        now = datetime.datetime.now().isoformat(timespec="seconds")
        options.chat_template_time = accord.settle("time", now)
    cpus = int(held_resources().get("CPU", 0))
    if cpus and options.threads is None and options.distributed_executor_backend != "ray":
        ranks = max(options.world_size(), 1)
        options.threads = max(cpus // ranks, 1)
    return options


class Generate:
    """A class for `Dataset.map_batches`, of which each actor holds one engine.

    A row means what it does to `lockstep generate`, whose flags the keywords here are named for.
    Its seed comes from `seed` and from its value in the column `key`, so its result does not depend
    on the batches, the replicas or retries. The other keywords are those of LLM.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        key: str = "id",
        sampling_params: Sampling | None = None,
        chat: bool = False,
        prompt_key: str | None = None,
        keep_prompt: bool = False,
        add_generation_prompt: bool = True,
        lora: str | None = None,
        **options: Any,
    ) -> None:
        if key == "extra" or key in result_types():
            raise _core.InvalidArgument(f"key cannot be {key}, which is a column of the output")
        self._key, self._keep_prompt = key, keep_prompt
        self._sampling = {} if sampling_params is None else sampling_params
        _check_sampling(self._sampling)
        self._row_flags: dict[str, Any] = {
            "chat": chat,
            "lora": lora or "",
            "prompt_key": prompt_key or "",
            "add_generation_prompt": add_generation_prompt,
        }
        self._accord = Accord({"model": model, **options})
        self._options = _options_in_actor({"model": model, **options}, self._accord)
        if lora and lora not in self._options.lora_modules:
            raise _core.InvalidArgument(f"lora is {lora!r}, which lora_modules lacks")
        self._has_warned = False
        self._start_engine()

    def __call__(self, batch: Any) -> Any:
        """Takes an Arrow table or a dict of numpy arrays, and returns an Arrow table."""
        rows = open_batch(batch)
        self._check_columns(rows.names)
        data, read = self._split_columns(rows.names)
        try:
            results = self._run(rows, read)
        except _core.EngineError as error:
            # Ray runs a batch again if its actor dies, but not if one of the actor's workers does.
            _logger.warning("starting the engine again, since %s", error)
            self._engine.shutdown()
            self._start_engine()
            results = self._run(rows, read)
        table = pa.Table.from_pylist(results, pa.schema(result_types()))
        if data:
            table = table.add_column(0, "extra", rows.data_column(data))
        return table.add_column(0, self._key, rows.key_column(self._key))

    def _start_engine(self) -> None:
        self._engine = _core.Engine(self._options)
        plan = self._engine.plan()
        self._accord.require(
            "kernel set", plan["kernel_set"], "use nodes of one kind, or set LOCKSTEP_CPU_ISA"
        )
        self._accord.require(
            "digest of the weights",
            self._engine.weights_digest(),
            "give every node the same files, and name a hub model's commit in revision",
        )
        sampling: object = self._sampling
        if isinstance(sampling, SamplingParams):
            sampling = to_core(sampling, plan["max_model_len"])
        self._rules = _core.RowRules(self._engine, sampling, **self._row_flags)

    def _check_columns(self, names: list[str]) -> None:
        for keyword, name in ("key", self._key), ("prompt_key", self._row_flags["prompt_key"]):
            if name and name not in names:
                raise _core.InvalidArgument(
                    f"{keyword} is {name!r}, but the data set's columns are {', '.join(names)}"
                )

    def _split_columns(self, names: list[str]) -> tuple[list[str], list[str]]:
        """The columns that go to `extra`, and those that make a request."""
        unread, unknown = self._rules.data_columns(names, keep_prompt=False)
        if (unknown := [name for name in unknown if name != self._key]) and not self._has_warned:
            _logger.warning("these columns go to extra, and have no effect: %s", ", ".join(unknown))
            self._has_warned = True
        labels = [name for name in ("id", "custom_id") if name != self._row_flags["prompt_key"]]
        kept = self._rules.data_columns(names, self._keep_prompt)[0] + labels
        data = [name for name in names if name in kept and name != self._key]
        return data, [name for name in names if name not in unread + labels]

    def _run(self, rows: Batch, read: list[str]) -> list[dict[str, Any]]:
        made = [self._request(rows, index, read) for index in range(len(rows))]
        outputs = requests.run(self._engine, made, lambda index: None, return_errors=True)
        return list(map(_result, made, outputs))

    def _request(self, rows: Batch, index: int, read: list[str]) -> _core.Request | Failure:
        try:
            seed_index = _seed_index(self._key, rows.row(index, [self._key])[self._key])
            return self._rules.request(to_json(rows.row(index, read)), seed_index)
        except (TypeError, ValueError, KeyError) as error:
            return Failure(str(error))


def _result(
    request: _core.Request | Failure, output: _core.RequestOutput | Failure
) -> dict[str, Any]:
    if isinstance(output, Failure):
        return {"error": output.cause}
    assert not isinstance(request, Failure)
    return to_results(_core.format_result_row(request, output))
