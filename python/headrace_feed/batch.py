"""What a trainer receives."""
from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, order=True)
class BatchId:
    """A batch must be a pure function of its id, so that any worker can make it, and make it again."""

    seed: int
    epoch: int
    #: Among the batches of all ranks.
    index: int


@dataclass(frozen=True, eq=False)
class Jagged:
    """Stored row i is values[offsets[i]:offsets[i + 1]]. With an inverse, row r is stored row inverse[r]."""

    values: torch.Tensor
    offsets: torch.Tensor
    inverse: torch.Tensor | None = None

    def expand(self) -> Jagged:
        """Every row written out, on the same device."""
        import torch

        if self.inverse is None:
            return self
        rows = self.inverse.long()
        stored = self.offsets.long()
        lengths = stored.diff()[rows]
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        shifts = (stored[rows] - offsets[:-1]).repeat_interleave(lengths)
        return Jagged(self.values[torch.arange(len(shifts), device=shifts.device) + shifts], offsets)


class Batch(dict[str, "torch.Tensor"]):
    """Named tensors in one buffer, which goes back to the loader with the last of them and their views.

    torch's tree_map and its kin take it for a container. What they give has the id, but no address or nbytes.
    """

    id: BatchId
    #: The buffer's start and size.
    address: int
    nbytes: int

    def jagged(self, name: str) -> Jagged:
        """What BatchWriter.add_jagged wrote."""
        return Jagged(self[f"{name}.values"], self[f"{name}.offsets"], self.get(f"{name}.inverse"))

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle leaves out what the native module keeps here."""
        return {name: value for name, value in vars(self).items() if name != "_receipt"}
