"""The tables that Settle sums. Equal ones are one array, which is how repeated layers are recognised."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.passes.planning.columns import Candidates, Column
from dtensor.passes.planning.costs import CostModel
from layouts import Array, Layout, Shape, TensorType


class Weight(NamedTuple):
    """How often a move runs. One that grows an operand which a loop only slices stays in the loop."""

    times: float
    growing: float  # a further factor for such a move


class Tables:
    def __init__(self, model: CostModel) -> None:
        self.model = model
        self.of_node = functools.cache(_of_node)
        self.of_moves = functools.cache(self._of_moves)
        self._prices = functools.cache(self._price_matrix)

    def _of_moves(
        self, whole: TensorType, ends: Sequence[Column], axes: Shape, rank: int, weight: Weight, paid: int
    ) -> Array:
        """The first `paid` ends are there already; each of the others comes from the cheapest before it.

        Each end varies along its entry of `axes`, or not at all if that is `rank`.
        """
        indices = list(map(_index, ends, axes, itertools.repeat(rank)))
        total: Array | None = None
        for i in range(paid, len(ends)):
            cheapest: Array | None = None
            for j in range(i):
                cost = self._prices(whole, ends[j].distinct, ends[i].distinct, weight)[indices[j], indices[i]]
                cheapest = cost if cheapest is None else np.minimum(cheapest, cost)
            total = cheapest if total is None else total + cheapest
        assert total is not None
        return total

    def _price_matrix(
        self, whole: TensorType, sources: Sequence[Layout], targets: Sequence[Layout], weight: Weight
    ) -> Array:
        pairs = itertools.product([whole], sources, targets)
        prices = np.array(list(itertools.starmap(self.model.of_move, pairs))).reshape(len(sources), -1)
        if weight.growing != 1:
            prices[np.greater.outer([x.shards for x in sources], [x.shards for x in targets])] *= weight.growing
        return prices if weight.times == 1 else prices * weight.times


def _of_node(candidates: Candidates, times: float, local_cost: float) -> Array:
    """What a node's strategies cost. `local_cost` is for holding all of its last result, or else its operand."""
    takes, gives = candidates.columns()
    layouts = (gives[-1] if gives else takes[0]).layouts
    costs = candidates.costs or [0] * len(layouts)
    return np.array([cost * times + local_cost / layout.shards for cost, layout in zip(costs, layouts, strict=True)])


@functools.cache
def _index(end: Column, axis: int, rank: int) -> Array:
    """For each choice along `axis` of a table, the place of its layout in `end.distinct`."""
    if axis == rank:
        return np.zeros((1,) * rank, np.intp)
    return np.array(end.index).reshape((1,) * axis + (-1,) + (1,) * (rank - axis - 1))
