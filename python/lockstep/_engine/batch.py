"""Runs the requests of one call, for both LLM and VerlEngine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lockstep import _core
from lockstep._convert.images import AnyImage, to_image


class Failure(NamedTuple):
    """Stands in for a request that could not be made, or for the output of one that failed."""

    cause: str


def make_request(
    prompt: str | Sequence[int] | _core.Chat,
    params: _core.SamplingParams,
    images: Sequence[AnyImage],
    **fields: Any,
) -> _core.Request | Failure:
    converted = []
    for number, image in enumerate(images, 1):
        try:
            converted.append(to_image(image))
        except _core.InvalidArgument as error:
            return Failure(f"image {number}: {error}")
    return _core.Request(prompt, params, images=converted, **fields)


def run(
    engine: _core.Engine,
    requests: Sequence[_core.Request | Failure],
    on_end: Callable[[int], object],
    return_errors: bool,
) -> list[_core.RequestOutput | Failure]:
    """Calls `on_end` with the index of each request that ends. Unless `return_errors` is set, the
    first failure raises and aborts the rest.
    """
    results: dict[int, _core.RequestOutput | Failure] = {}
    made = {index: one for index, one in enumerate(requests) if not isinstance(one, Failure)}
    indices = list(made)

    def end(index: int, result: _core.RequestOutput | Failure) -> None:
        results[index] = result
        on_end(index)

    def on_output(position: int, output: _core.RequestOutput) -> None:
        if output.failed and not return_errors:
            raise _core.Error(f"request {position} failed: {output.error}")
        end(indices[position], Failure(output.error) if output.failed else output)

    for index, request in enumerate(requests):
        if isinstance(request, Failure):
            if not return_errors:
                raise _core.InvalidArgument(f"request {index}: {request.cause}")
            end(index, request)
    engine.generate(list(made.values()), on_output, return_errors)
    return [results[index] for index in range(len(requests))]
