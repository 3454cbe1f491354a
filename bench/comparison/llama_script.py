"""Lays a job out as the steps that suit llama.cpp best, in the scripts of llama_driver.cpp."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from harness.workloads import Workload

PILOT_PREFILL_ROWS = 1024  # Whole batches of every size that is tried.
PILOT_DECODE_ROWS = 128


class Chunk(NamedTuple):
    sequence: int
    position: int
    rows: int
    draws: bool


@dataclass
class Step:
    is_prefill: bool
    chunks: list[Chunk]
    afterwards: list[str] = field(default_factory=list)  # Lines that copy or drop KV.

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def lines(self, is_computed: bool) -> list[str]:
        numbers = " ".join(str(int(number)) for chunk in self.chunks for number in chunk)
        return [f"{'run' if is_computed else 'skip'} {numbers}", *self.afterwards]


def prefill(
    families: list[list[int]], position: int, rows: int, draws: bool, ubatch: int
) -> Iterator[Step]:
    """The first sequence of each family computes the rows, and the others get a copy.

    A step takes whole prompts where it can. Given more, llama.cpp would take a few rows of each,
    which are too few for its tiled attention.
    """
    step = Step(True, [])
    for first, *others in families:
        for done in range(0, rows, ubatch):
            taken = min(ubatch, rows - done)
            if step.rows + taken > ubatch:
                yield step
                step = Step(True, [])
            step.chunks.append(Chunk(first, position + done, taken, draws and done + taken == rows))
        step.afterwards += [f"copy {first} {other}" for other in others]
    yield step


def decode(lengths: list[int], position: int, goes_on: bool) -> Iterator[Step]:
    """A conversation that goes on needs the KV of its last token too, but no logits of it."""
    counts = [length if goes_on else length - 1 for length in lengths]
    for done in range(max(counts)):
        running = [sequence for sequence, count in enumerate(counts) if count > done]
        chunks = [Chunk(s, position + done, 1, done + 1 < lengths[s]) for s in running]
        ended = [] if goes_on else [s for s in running if counts[s] == done + 1]
        yield Step(False, chunks, [f"drop {sequence}" for sequence in ended])


def steps_of(work: Workload, ubatch: int) -> list[Step]:
    """With a cache for each sequence, llama.cpp batches only consecutive ids.

    So the longest sample gets the first id, as if it were known beforehand, and no gap ever opens.
    """
    streams = sorted(range(work.streams), key=lambda stream: -work.lengths[stream])
    lengths = [work.lengths[stream] for stream in streams]
    families: list[list[int]] = [[] for _ in range(work.prompts)]
    for sequence, stream in enumerate(streams):
        families[stream // work.samples].append(sequence)
    steps: list[Step] = []
    if work.system_tokens:
        firsts = [family[0] for family in families]
        steps += prefill([firsts], 0, work.system_tokens, False, ubatch)
    for turn in range(work.turns):
        position = work.system_tokens + turn * (work.prompt_tokens + work.new_tokens)
        steps += prefill(families, position, work.prompt_tokens, True, ubatch)
        steps += decode(lengths, position + work.prompt_tokens, turn + 1 < work.turns)
    return steps


def counted(work: Workload, steps: list[Step]) -> dict[int, float]:
    """The steps whose time counts, each with the weight of 1."""
    return {i: 1 for i, s in enumerate(steps) if not (s.is_prefill and work.times_only_decoding)}


def sampled(work: Workload, steps: list[Step]) -> dict[int, float]:
    """A few of those for a pilot, with the weights by which they stand for all the rows.

    They are the prompts' middle rows, and decode steps that are evenly spaced among the decoded
    rows, so that the pilot meets the contexts and the batches that the job does. It only ranks
    settings: the last steps of a draining batch are rare among the rows, so its rate is too high.
    """
    weights: dict[int, float] = {}
    if prefills := [i for i in counted(work, steps) if steps[i].is_prefill]:
        ends = list(accumulate(steps[i].rows for i in prefills))
        start = ends[-1] // 2 // PILOT_PREFILL_ROWS * PILOT_PREFILL_ROWS
        first = bisect_right(ends, start)
        middle = prefills[first : max(first + 1, bisect_right(ends, start + PILOT_PREFILL_ROWS))]
        weights |= dict.fromkeys(middle, ends[-1] / sum(steps[i].rows for i in middle))
    if decodes := [i for i, step in enumerate(steps) if not step.is_prefill]:
        ends = list(accumulate(steps[i].rows for i in decodes))
        marks = min(max(PILOT_DECODE_ROWS // work.streams, 4), 16)
        for mark in range(marks):
            i = decodes[bisect_right(ends, ends[-1] * (mark + 0.5) / marks)]
            weights[i] = weights.get(i, 0) + ends[-1] / marks / steps[i].rows
    return weights
