"""Expert parallelism, on the groups, the all-to-alls and the ZeRO placement of DeepSpeed's AutoEP.

AutoEP's own layer is not swapped in. It would rename and cut the weights, build each of them whole
first, and compute the router in 16 bits.
"""

from torch import Tensor

from ds_train.distributed import internals
from ds_train.nn.experts import Exchange, Splits


class ExpertGroup(Exchange):
    """Neighbouring ranks, which hold a layer's experts between them."""

    def __init__(self, size: int) -> None:
        """Collective."""
        self.name, self._group = internals.new_expert_group(size)
        super().__init__(self._group.rank(), size)

    def splits(self, counts: Tensor, num_rows: int) -> Splits:
        return Splits(*internals.exchange_counts(counts, self._group))

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return internals.exchange_rows(rows, sent, received, self._group)
