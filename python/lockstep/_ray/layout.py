"""Decides which node gets which rank. It needs no Ray."""

from collections.abc import Mapping


def lay_out(room: Mapping[str, int], home: str, stages: int, stage_size: int) -> list[str] | None:
    """Each rank's node, or None if they do not fit. `room` counts the ranks that a node can take.

    Rank 0 is on `home`. The ranks of a stage, which is a whole replica unless that is a pipeline,
    exchange activations in every layer. So as many stages as possible are whole on one node, and
    the others take few nodes.
    """
    if room.get(home, 0) < 1 or sum(room.values()) < stages * stage_size:
        return None
    left = dict(room)

    def take(node: str, wanted: int) -> list[str]:
        count = min(wanted, left[node])
        left[node] -= count
        return [node] * count

    def fullest_with_room(wanted: int) -> str | None:
        fitting = [node for node in left if left[node] >= wanted]
        return min(fitting, key=lambda node: (node != home, left[node], node), default=None)

    placed = [take(home, stage_size)]
    for _ in range(1, stages):
        node = fullest_with_room(stage_size)
        placed.append(take(node, stage_size) if node else [])
    for nodes in placed:
        while missing := stage_size - len(nodes):
            nodes += take(fullest_with_room(missing) or max(left, key=left.__getitem__), missing)
    return [node for nodes in placed for node in nodes]
