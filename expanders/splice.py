"""splice: results made of ranges of the operands. Rolls, shifts, splits and stencils are raised to it.

Slice, pad and concatenate are special cases, and share its strategies and its way across shard borders.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from expanders.core.expander import ManyOptions, Price, Strategy
from expanders.core.factors import FactorExpander, Rule, linear_in
from expanders.core.options import Options
from expanders.core.registry import register
from expanders.core.signature import Signature, require, require_dims
from expanders.core.template import Local, LocalEmitter
from expanders.exchange import Held, clip, contribute, deliver, exchange, in_a_row, in_blocks
from expanders.runs import Want, assemble, pooled
from layouts import Array, Axes, Layout, Mesh, Shape, TensorType, group_size
from layouts.mesh import disjoint, merged
from layouts.types import DType, kind_of

Pieces = tuple[tuple[int, int, int], ...]
"""(operand, start, count) for each range in turn. A scalar operand is repeated."""

Recipe = tuple[tuple[int, Pieces], ...]
"""The pieces of each dimension that changes. With several dimensions there is one array and at most one scalar."""


def moving_rule(sig: Signature, dims: Iterable[int]) -> Rule:
    """The rule of an op that copies its operands' elements, and displaces them only along `dims`."""
    return _moving_rule(tuple([x.rank for x in sig.operands]), len(sig.results), frozenset(dims))


@functools.cache
def _moving_rule(ranks: tuple[int, ...], results: int, moves: frozenset[int]) -> Rule:
    operands = tuple([tuple(range(rank)) for rank in ranks])
    return Rule(operands, operands[:1] * results, linear=linear_in(*range(len(ranks))), moves=moves)


def neutral(dtype: DType) -> Array:
    """What a device adds to a masked result where it owns nothing. Unlike 0.0, -0.0 keeps the sign of a zero."""
    return np.array(complex(-0.0, -0.0) if kind_of(dtype) == "c" else -0.0).astype(dtype)


def masked(strategy: Strategy, dims: Sequence[int], dtype: DType) -> Iterator[Strategy]:
    """`strategy` with `dims` of the results whole and partial: each device gives only the elements that it owns."""
    layout, reduction = strategy.results[0], "max" if kind_of(dtype) == "b" else "sum"
    can_add = dtype.itemsize > 1 or dtype.name in ("bool", "int8", "uint8")
    if dims and can_add and layout.reduction in ("", reduction):
        pending = sum([layout.dims[d] for d in dims], layout.partial)
        layout = _whole_along(layout, dims).with_partial(pending, reduction)
        yield Strategy(strategy.operands, (layout,) * len(strategy.results))


def _whole_along(layout: Layout, dims: Sequence[int]) -> Layout:
    kept = tuple([() if d in dims else axes for d, axes in enumerate(layout.dims)])
    return Layout.of(layout.mesh, kept, layout.partial, layout.reduction)


@dataclasses.dataclass(eq=False, kw_only=True)
class RowExpander(FactorExpander):
    """Where it takes or puts one row, as a scan does, the axes of the rows are also proposed within a row.

    One all-to-all of the operand can then stand in for a reduction at every step, and divide the steps' work.
    """

    row: Callable[[Signature], TensorType] | None = None  # the part of operand 0 that it reads or writes

    def __post_init__(self) -> None:
        self.has_detours = self.row is not None

    def detours(self, sig: Signature, mesh: Mesh, options: ManyOptions) -> ManyOptions:
        first, *rest = options
        shape = sig.operands[0].shape
        if self.row and first.dims and self.row(sig).shape == (1, *shape[1:]):
            first = _with_rows_split(first, shape)
            if sig.results[0] is sig.operands[0]:  # the operand may be a constant, which keeps no options
                rest[-1] = _with_rows_split(rest[-1], shape)
        return (first, *rest)


def _with_rows_split(options: Options, shape: Shape) -> Options:
    dims = list(options.dims)
    for axis in {axes[0] for axes in dims[0] if len(axes) == 1}:
        taken = [max([group_size(axes) for axes in own if disjoint(axes, (axis,))], default=1) for own in options.dims]
        fitting = [d for d, n in enumerate(shape) if d and n % axis.size == 0]
        if dim := min(fitting, key=lambda d: shape[d] % (taken[d] * axis.size) != 0, default=0):
            others = [axes[0] for axes in options.dims[dim] if len(axes) == 1 and disjoint(axes, (axis,))]
            dims[dim] |= {(axis,), *(merged(sorted([axis, other])) for other in others)}
    return Options.of(options.mesh, dims)


class RangeExpander(RowExpander):
    """Along a moving dimension, small operands may also stay whole, and small results may be `masked`."""

    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        found, moves = super().strategies(sig, mesh, operands, results), sorted(self.rule_of(sig).moves)
        for strategy in found.copy():
            if dims := [d for d in moves if strategy.results[0].dims[d]]:
                found += self._variants(sig, strategy, dims)
        return list(dict.fromkeys(found))

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        """Every line along the moving dimensions sends the same, so one expansion prices all that split those alike."""
        moves, layouts = self.rule_of(sig).moves, strategy.operands + strategy.results
        if not any(strategy.results[0].dims[d] for d in moves):
            return Price(0)  # local, or masked
        shape = strategy.results[0].local_shape(sig.results[0].shape)
        lines = math.prod([size for d, size in enumerate(shape) if d not in moves])
        key = (Price, *[layout.dims[d] for layout in layouts if layout.dims for d in moves])
        if key not in sig.memo:
            sig.memo[key] = (self.template(sig, strategy).traffic, lines or 1)
        traffic, its_lines = sig.memo[key]
        return Price(0, tuple([(axes, nbytes * lines / its_lines) for axes, nbytes in traffic]))

    def _variants(self, sig: Signature, strategy: Strategy, dims: list[int]) -> Iterator[Strategy]:
        first, layout = sig.operands[0], strategy.results[0]
        if len(sig.operands) == 1:
            block = layout.local_shape(first.shape)
            small = [d for d in dims if sum([x.shape[d] for x in sig.results]) <= min(2 * block[d], first.shape[d] - 1)]
            yield from masked(strategy, small, first.dtype)
            return
        sizes = {i: x.size for i, x in enumerate(sig.operands) if x.rank}
        largest = max(sizes.values()) if len(sizes) > 1 else sig.results[0].size // 2
        groups = [[i] for i in sizes] if len(sizes) == 2 else [[i for i, size in sizes.items() if size < largest]]
        for group in filter(None, groups):
            layouts = [_whole_along(x, dims) if i in group else x for i, x in enumerate(strategy.operands)]
            yield Strategy(tuple(layouts), strategy.results)


def held_operands(sig: Signature, strategy: Strategy, operands: Sequence[Local], dim: int) -> list[Held]:
    return [
        in_blocks(x, dim, layout.dims[dim], whole.shape[dim]) if x.rank else Held(x)
        for x, layout, whole in zip(operands, strategy.operands, sig.operands, strict=True)
    ]


def splice_dim(
    emit: LocalEmitter, sources: Sequence[Held], dim: int, strategy: Strategy, outputs: Sequence[Pieces]
) -> list[Local]:
    """The shards of each of `outputs` along `dim`, in the layout of the strategy's results."""
    axes, owners = strategy.results[0].dims[dim], strategy.operands[0].dims[dim]
    if owners and not axes:
        rest = emit.constant(neutral(sources[0].array.dtype))
        return [contribute(emit, sources, dim, owners, in_a_row(pieces), rest) for pieces in outputs]
    return exchange(emit, sources, dim, axes, [_blocks_of(pieces, axes) for pieces in outputs])


def _blocks_of(pieces: Pieces, axes: Axes) -> Want:
    n, runs = group_size(axes), in_a_row(pieces)
    block = -(-sum([count for _, _, count in pieces]) // n)
    return Want(block, [clip(runs, i * block, block) for i in range(n)])


def _splice_types(*operands: TensorType, recipes: tuple[Recipe, ...]) -> list[TensorType]:
    first, arrays = operands[0], [x for x in operands if x.rank]
    dims = {dim for recipe in recipes for dim, _ in recipe}
    require_dims(tuple(dims), first.rank)
    require(len({x.dtype for x in operands}) == 1, "the operands differ in dtype", "Convert them to one dtype.")
    require(recipes and all(recipe and all(dict(recipe).values()) for recipe in recipes), "a result has no pieces")
    if len(dims) > 1:
        require(len(arrays) == 1 and len(operands) < 3, "several dimensions take one array and at most one scalar")
    require(len({x.with_dim(min(dims), 0) for x in arrays}) == 1, "the arrays differ in another dimension")
    types = []
    for recipe in recipes:
        result = first
        for dim, pieces in recipe:
            ranges = [(a, count, operands[i].shape[dim] if operands[i].rank else a + count) for i, a, count in pieces]
            require(all(0 <= a <= a + count <= n for a, count, n in ranges), "a piece lies outside its operand")
            result = result.with_dim(dim, sum([count for _, _, count in pieces]))
        types.append(result)
    return types


def splice(*operands: Array, recipes: tuple[Recipe, ...]) -> tuple[Array, ...]:
    results = []
    for recipe in recipes:
        sources = list(operands)
        for dim, pieces in recipe:
            before, after = sources[0].shape[:dim], sources[0].shape[dim + 1 :]
            parts = [
                sources[i][(*[slice(None)] * dim, slice(start, start + count))]
                if sources[i].ndim
                else np.broadcast_to(sources[i], (*before, count, *after))
                for i, start, count in pieces
            ]
            sources[0] = parts[0] if len(parts) == 1 else np.concatenate(parts, dim)
        results.append(sources[0])
    return tuple(results)


class _Splice(RangeExpander):
    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        recipes, whole = [dict(recipe) for recipe in sig.attrs["recipes"]], sig.operands[0]
        dims = sorted(self.rule_of(sig).moves, key=lambda d: sig.results[0].shape[d] / (whole.shape[d] or 1))
        if len(recipes) > 1 and len(dims) > 1:
            return self._through_one_halo(emit, sig, strategy, recipes, dims, operands)
        results = list(operands[:1])
        for dim in dims:
            sources = held_operands(sig, strategy, [results[0], *operands[1:]], dim)
            results = splice_dim(emit, sources, dim, strategy, [recipe[dim] for recipe in recipes])
        return results

    def _variants(self, sig: Signature, strategy: Strategy, dims: list[int]) -> Iterator[Strategy]:
        if len(sig.results) == 1 or len(self.rule_of(sig).moves) == 1:
            yield from super()._variants(sig, strategy, dims)

    def _through_one_halo(
        self,
        emit: LocalEmitter,
        sig: Signature,
        strategy: Strategy,
        recipes: list[dict[int, Pieces]],
        dims: list[int],
        operands: Sequence[Local],
    ) -> list[Local]:
        """Grow the shard by all that any result needs, one dimension after another, so that corners come along."""
        grown, *fills = operands
        layout, wants = strategy.results[0], {}
        for dim in dims:
            same = ((0, 0, sig.operands[0].shape[dim]),)
            needs = [_blocks_of(recipe.get(dim, same), layout.dims[dim]) for recipe in recipes]
            sources = held_operands(sig, strategy, [grown, *fills], dim)
            grown, wants[dim] = pooled(emit, *deliver(emit, sources, dim, layout.dims[dim], needs), dim)
        results = [grown] * len(recipes)
        for dim in dims:
            pairs = zip(results, wants[dim], strict=True)
            results = [assemble(emit, [x, *fills], dim, layout.dims[dim], want) for x, want in pairs]
        return results


register(
    _Splice(
        "splice",
        _splice_types,
        splice,
        rule=lambda sig: moving_rule(sig, [dim for recipe in sig.attrs["recipes"] for dim, _ in recipe]),
        doc="Any layout. One range exchange serves all its results: an element travels to a device at most once.",
    )
)
