"""Combines the results of a group's shards where no all-reduce can: products, argmax, any other reducer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from expanders.core.expander import ManyOptions, Strategy
from expanders.core.factors import FactorExpander, reduced_factors
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter
from layouts import Array, Axes, Mesh, group_size
from layouts.mesh import merged
from layouts.routes import prime_axes
from layouts.shards import ceil_div

Fold = Callable[[Sequence[Local], Local | None], Sequence[Local]]
"""Reduces stacks along dimension 0. The second argument says which rows count; None if all do."""


class Group(NamedTuple):
    """The devices whose shard results are to be combined, and where the outcome goes."""

    axes: Axes
    holds_data: Array  # for each member: False if its shard is all padding
    split_dim: int | None  # the dimension of the results that the members share out; None if each gets the whole


@dataclasses.dataclass(eq=False, kw_only=True)
class CombiningExpander(FactorExpander):
    """An op whose moving factors are reduced. Like a reduce-scatter, it may leave its results split further."""

    def has_own_strategies(self) -> bool:
        return type(self) is not CombiningExpander

    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        found = super().strategies(sig, mesh, operands, results)
        if not self.rule_of(sig).moves:
            return found
        for strategy in found.copy():
            axes, layout = self._reduced_axes(sig, strategy), strategy.results[0]
            for dim, size in enumerate(sig.results[0].shape):
                if axes and size and size % (layout.counts[dim] * group_size(axes)) == 0:
                    split = layout.with_dim(dim, layout.dims[dim] + axes)
                    found.append(Strategy(strategy.operands, (split,) * len(sig.results), f"split {dim}"))
        return found

    def _reduced_dims(self, sig: Signature) -> list[int]:
        rule = self.rule_of(sig)
        return [d for d, factor in enumerate(rule.operands[0]) if factor in reduced_factors(rule)]

    def _reduced_axes(self, sig: Signature, strategy: Strategy) -> Axes:
        return merged(axis for d in self._reduced_dims(sig) for axis in strategy.operands[0].dims[d])

    def group(self, sig: Signature, strategy: Strategy) -> Group:
        layout, shape, holds_data = strategy.operands[0], sig.operands[0].shape, np.ones((), bool)
        for d in self._reduced_dims(sig):
            holds_data = holds_data[..., None] & (np.arange(layout.counts[d]) * layout.local_shape(shape)[d] < shape[d])
        split_dim = int(strategy.variant.removeprefix("split ")) if strategy.variant else None
        return Group(self._reduced_axes(sig, strategy), holds_data.reshape(-1), split_dim)


def _staged_bytes(axes: Axes, parts: Sequence[Local]) -> int:
    return sum(axis.size - 1 for axis in prime_axes(axes)) * sum(x.type.nbytes for x in parts)


def _shared_bytes(axes: Axes, parts: Sequence[Local], wanted: int) -> int:
    n = group_size(axes)
    return (n - 1) * ceil_div(parts[0].type.size, n) * sum(x.dtype.itemsize for x in (*parts, *parts[wanted:]))


def combined_bytes(axes: Axes, parts: Sequence[Local], wanted: int = 0) -> int:
    """What `combine` sends when every member gets the whole outcome."""
    return min(_staged_bytes(axes, parts), _shared_bytes(axes, parts, wanted))


def combine(emit: LocalEmitter, parts: Sequence[Local], group: Group, fold: Fold, wanted: int = 0) -> Sequence[Local]:
    """Fold the members' `parts` in order of index, by the cheapest exchange. Returns those from `wanted` on."""
    if group.split_dim is not None:
        return _fold_own_block(emit, parts, group, fold, group.split_dim)[wanted:]
    if _staged_bytes(group.axes, parts) <= _shared_bytes(group.axes, parts, wanted):
        return _fold_in_stages(emit, parts, group, fold)[wanted:]
    whole = parts[0].type
    flat = [emit.pad_dim(emit.reshape(x, [whole.size]), 0, 0, -whole.size % group_size(group.axes)) for x in parts]
    blocks = _fold_own_block(emit, flat, group, fold, 0)[wanted:]
    gathered = [emit.op("all_gather", x, dim=0, axes=group.axes) for x in blocks]
    return [emit.reshape(emit.slice_dim(x, 0, 0, whole.size), whole.shape) for x in gathered]


def _as_row(emit: LocalEmitter, x: Local) -> Local:
    return emit.reshape(x, (1, *x.shape))


def _fold_own_block(emit: LocalEmitter, parts: Sequence[Local], group: Group, fold: Fold, dim: int) -> Sequence[Local]:
    stacks = [emit.op("all_to_all", _as_row(emit, x), split_dim=dim + 1, concat_dim=0, axes=group.axes) for x in parts]
    return fold(stacks, None if group.holds_data.all() else emit.constant(group.holds_data))


def _fold_in_stages(emit: LocalEmitter, parts: Sequence[Local], group: Group, fold: Fold) -> Sequence[Local]:
    """Gathering over one small factor at a time sends log(n) rows where one gather sends n - 1."""
    stages, holds_data = prime_axes(group.axes), group.holds_data
    while stages:
        axis = stages.pop()
        rows = holds_data.reshape(-1, axis.size)
        stacks = [emit.op("all_gather", _as_row(emit, x), dim=0, axes=(axis,)) for x in parts]
        parts = fold(stacks, None if rows.all() else emit.per_device(rows, merged(stages), bool))
        holds_data = rows[:, 0]
    return parts
