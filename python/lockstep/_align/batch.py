"""Finds the sequences in a padded or packed batch, since the engine's ops take no padding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep._core import InvalidArgument


@dataclass(frozen=True)
class Batch:
    is_token: Tensor  # [batch, width]: false for padding.
    tokens: Tensor  # All of them, one sequence after another. Each is a row of every value.
    positions: Tensor
    lengths: list[int]

    @classmethod
    def of(cls, input_ids: Tensor, mask: Tensor | None, position_ids: Tensor | None) -> "Batch":
        if input_ids.dim() != 2:
            raise InvalidArgument(f"input_ids must be [batch, width], not {list(input_ids.shape)}")
        is_token = _read_mask(input_ids, mask)
        if position_ids is None:
            position_ids = is_token.cumsum(1) - 1
        positions = position_ids.expand_as(input_ids)[is_token]
        starts = (positions == 0).nonzero().flatten()
        is_first_of_row = is_token.cumsum(1)[is_token] == 1
        follows = (positions == positions.roll(1) + 1) & ~is_first_of_row
        if not ((positions == 0) | follows).all():
            raise InvalidArgument(
                "the position_ids of each sequence must count up from 0, as they do in the engine"
            )
        lengths = starts.diff(append=starts.new_tensor([len(positions)])).tolist()
        # A rank with nothing but padding still runs every op, since the others wait for its part.
        return cls(is_token, input_ids[is_token], positions, lengths or [0])

    def row_numbers(self) -> Tensor:
        """[batch, width]: the row of each token. Those of padding mean nothing."""
        return self.is_token.flatten().cumsum(0).view_as(self.is_token) - 1


def _read_mask(input_ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        raise InvalidArgument(
            "an aligned model takes an attention_mask of the shape of input_ids; "
            "give packed sequences by their position_ids"
        )
    if ((mask != 0) & (mask != 1)).any():
        raise InvalidArgument(
            "an attention_mask holds only 0 and 1; give packed sequences by their position_ids"
        )
    return mask != 0


def spread(rows: Tensor, places: Tensor) -> Tensor:
    """Puts the rows where `places` is true, and zeros elsewhere."""
    if places.all():
        return rows.reshape(*places.shape, *rows.shape[1:])
    return rows.new_zeros(*places.shape, *rows.shape[1:]).index_put((places,), rows)
