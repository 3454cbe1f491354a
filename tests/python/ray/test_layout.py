"""Which node gets which rank."""

import random
from collections import Counter

import pytest

from lockstep._ray.layout import lay_out


@pytest.mark.parametrize(
    ("room", "replicas", "size", "wanted"),
    [
        ({"a": 8, "b": 8}, 2, 4, "aaaaaaaa"),
        ({"a": 3, "b": 3}, 2, 2, "aabb"),
        ({"a": 8, "b": 8}, 1, 16, "a" * 8 + "b" * 8),
        ({"a": 1, "b": 2, "c": 1}, 2, 2, "acbb"),
        ({"a": 1, "b": 1, "c": 3, "d": 4}, 1, 4, "accc"),
        ({"a": 0, "b": 8}, 1, 1, None),
        ({"b": 8}, 1, 1, None),
        ({"a": 2, "b": 1}, 2, 2, None),
    ],
)
def test_examples(room, replicas, size, wanted):
    assert lay_out(room, "a", replicas, size) == (wanted and list(wanted))


def test_ranks_fit_and_no_more_replicas_could_be_whole():
    draw = random.Random(1)
    for _ in range(3000):
        room = {node: draw.randrange(9) for node in "abcde"[: draw.randint(1, 5)]}
        replicas, size = draw.randint(1, 5), draw.randint(1, 6)
        nodes = lay_out(room, "a", replicas, size)
        assert (nodes is not None) == (room["a"] > 0 and sum(room.values()) >= replicas * size)
        if nodes is None:
            continue
        assert len(nodes) == replicas * size and nodes[0] == "a"
        assert Counter(nodes) <= Counter(room)
        whole = sum(len(set(nodes[at : at + size])) == 1 for at in range(0, len(nodes), size))
        may_be_whole = replicas if room["a"] >= size else replicas - 1
        assert whole == min(may_be_whole, sum(count // size for count in room.values()))
