"""Turns TRL's rows, one for each sample, into seeded requests."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_SEED_BITS = 62


@dataclass
class Group:
    """`n` samples of one prompt, whose seeds count up from `seed`."""

    token_ids: list[int]
    images: list[Any]
    seed: int
    n: int = 1


class Sample(NamedTuple):
    """Each list has an entry for each token. Those that were not asked for are None."""

    token_ids: list[int]
    logprobs: list[list[float]] | None
    logprob_token_ids: list[list[int]] | None
    sampling_mask: list[list[int]] | None


def first_seed(given: int | None, process: int) -> int:
    """The seed of a call's first sample. No two samples share one, even if `given` is fixed.

    The trainer seeds torch's generator and saves it in each checkpoint, so a run that is repeated
    or resumed draws the same samples.
    """
    if given in (None, -1):
        given = int(torch.randint(2**_SEED_BITS, (), device="cpu"))
    return random.Random(f"{given} {process}").getrandbits(_SEED_BITS)


def group_rows(
    prompts: Sequence[Sequence[int]], images: Sequence[list[Any] | None] | None, seed: int
) -> list[Group]:
    """Joins neighbours with one prompt, so that they share its prefill. That changes no sample."""
    groups: list[Group] = []
    for row, (prompt, own) in enumerate(zip(prompts, images or [None] * len(prompts), strict=True)):
        group = Group(list(prompt), list(own or ()), seed + row)
        if groups and (groups[-1].token_ids, groups[-1].images) == (group.token_ids, group.images):
            groups[-1].n += 1
        else:
            groups.append(group)
    return groups


def own_share(samples: Sequence[Any], by_process: list[list[Group]], process: int) -> list[Sample]:
    """Of the samples that several processes' groups gave together."""
    counts = [sum(group.n for group in groups) for groups in by_process]
    first = sum(counts[:process])
    return [Sample(*sample) for sample in samples[first : first + counts[process]]]
