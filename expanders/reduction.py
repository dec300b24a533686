"""reduce with any body, and argmax and argmin."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from expanders.combining import CombiningExpander, combine, combined_bytes
from expanders.core.body import Body
from expanders.core.expander import Strategy
from expanders.core.factors import Rule
from expanders.core.registry import register
from expanders.core.signature import Signature, require, require_dims
from expanders.core.template import Local, LocalEmitter
from expanders.kernels.reducing import identity_of, reduce, search, search_body
from layouts import Array, Axes, Shape, TensorType, group_size
from layouts.routes import wire_factor
from layouts.shards import identity
from layouts.types import DType, kind_of


def _without(x: TensorType, dims: Shape) -> TensorType:
    require_dims(dims, x.rank)
    return x.with_shape([n for d, n in enumerate(x.shape) if d not in dims])


def require_reducer(body: Body, dtypes: Sequence[DType]) -> None:
    require(
        body.args == (*dtypes, *dtypes) and len(body.results) == len(dtypes),
        "the body must take two of each operand's dtype, and give one of each",
    )


def _reduce_type(*operands: TensorType, dims: Shape, body: Body) -> list[TensorType]:
    xs, inits = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    require(len({x.shape for x in xs}) == 1, "the operands differ in shape")
    require([*inits] == [x.with_shape(()) for x in xs], "each operand needs a scalar initial value of its dtype")
    require_reducer(body, [x.dtype for x in xs])
    return [_without(x, dims) for x in xs]


def _reduce_rule(sig: Signature) -> Rule:
    is_filled = tuple(map(bool, sig.operands[0].shape))
    return _rule_over(is_filled, sig.attrs["dims"], len(sig.results), sig.attrs["body"].reduction)


@functools.cache
def _rule_over(is_filled: tuple[bool, ...], dims: Shape, count: int, reduction: str) -> Rule:
    factors = tuple([d if filled or d not in dims else None for d, filled in enumerate(is_filled)])
    operands, results = (factors,) * count + ((),) * count, (tuple([d for d in range(len(factors)) if d not in dims]),)
    if reduction:
        return Rule(operands, results, reduction, addends=(1,), linear=((reduction, (0,)),))
    return Rule(operands, results * count, moves=frozenset(dims))


@functools.cache
def _skipping(body: Body) -> Body:
    """`body` on values that each come with a flag. One whose flag is False is an identity, whatever it holds."""
    count = len(body.results)

    def step(emit: LocalEmitter, *args: Local) -> list[Local]:
        (*xs, has_x), (*ys, has_y) = args[: count + 1], args[count + 1 :]
        cases = zip(body.inline(emit, xs + ys), xs, ys, strict=True)
        kept = [emit.select(has_x, emit.select(has_y, both, x), y) for both, x, y in cases]
        return [*kept, emit.op("or", has_x, has_y)]

    return Body.build((*body.args[:count], np.dtype(bool)) * 2, step)


def _reduce_valid(
    emit: LocalEmitter, body: Body, xs: Sequence[Local], dims: Shape, valid: Local | None
) -> Sequence[Local]:
    """The reduction of the elements that are `valid`, with no initial value taken in."""
    if (neutral := identity_of(body)) is not None:
        x = xs[0] if valid is None else emit.select(valid, xs[0], neutral)
        return emit.ops("reduce", x, emit.constant(neutral), dims=dims, body=body)
    flagged = [*xs, emit.full(xs[0].shape, True, bool) if valid is None else valid]
    inits = [emit.constant(0, x.dtype) for x in flagged]
    return emit.ops("reduce", *flagged, *inits, dims=dims, body=_skipping(body))[:-1]


def _expand_reduce(emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
    xs, inits = operands[: len(sig.results)], operands[len(sig.results) :]
    dims, body = sig.attrs["dims"], sig.attrs["body"]
    layout, shape, valid = strategy.operands[0], sig.operands[0].shape, None
    for d in dims:
        if shape[d] % layout.counts[d]:
            inside = emit.compare("LT", emit.global_indices(xs[0].shape, d, layout.dims[d]), shape[d])
            valid = inside if valid is None else emit.op("and", valid, inside)

    def fold(stacks: Sequence[Local], rows: Local | None) -> Sequence[Local]:
        valid = None if rows is None else emit.broadcast(rows, stacks[0].shape, [0])
        return _reduce_valid(emit, body, stacks, (0,), valid)

    totals = combine(emit, _reduce_valid(emit, body, xs, dims, valid), _REDUCE.group(sig, strategy), fold)
    results: list[Local] = body.inline(emit, [*(emit.broadcast(x, totals[0].shape, ()) for x in inits), *totals])
    return results


_REDUCE: CombiningExpander = register(
    CombiningExpander(
        "reduce",
        _reduce_type,
        reduce,
        rule=_reduce_rule,
        expand_moves=_expand_reduce,
        doc="Any layout. A sum, max, min, any or all over a sharded dimension is left partial. "
        "With any other body only the shards' results travel.",
    )
)


def _index_dtype(limit: int) -> DType:
    """The narrowest dtype that holds `limit`: indices travel in it."""
    return next(np.dtype(name) for name in ("uint8", "uint16", "int32", "int64") if limit <= np.iinfo(name).max)


class _Search(CombiningExpander):
    """argmax or argmin. It expands into a `reduce` of (value, index) pairs."""

    @property
    def extremum(self) -> str:
        return self.kind.removeprefix("arg")

    def _best(self, emit: LocalEmitter, x: Local, index: Local, dim: int) -> Sequence[Local]:
        inits = emit.constant(identity(self.extremum, x.dtype)), emit.constant(identity("min", index.dtype))
        return emit.ops("reduce", x, index, *inits, dims=(dim,), body=search_body(self.extremum, x.dtype, index.dtype))

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        (x,), dim = operands, sig.attrs["dim"]
        axes, block = strategy.operands[0].dims[dim], x.shape[dim]
        x = emit.mask_padding(x, dim, axes, sig.operands[0].shape[dim], identity(self.extremum, x.dtype))
        value, index = self._best(emit, x, emit.iota(x.shape, dim, np.int32 if block < 2**31 else np.int64), dim)
        if axes:
            offset = emit.offset(axes, block)
            index = emit.op("add", emit.convert(index, offset.dtype), offset)
            index = self._across_shards(emit, sig, strategy, value, index, block * group_size(axes))
        return [emit.convert(index, sig.attrs["dtype"])]

    def _across_shards(
        self, emit: LocalEmitter, sig: Signature, strategy: Strategy, value: Local, index: Local, size: int
    ) -> Local:
        group, pair = self.group(sig, strategy), (value, emit.convert(index, _index_dtype(size - 1)))
        width = value.dtype.itemsize + _index_dtype(2 * size).itemsize
        reducing = wire_factor("all_reduce", group_size(group.axes)) * value.type.size * width
        if group.split_dim is None and reducing < combined_bytes(group.axes, pair, wanted=1):
            return self._by_all_reduce(emit, value, index, group.axes, size)
        # An empty shard offers the worst value at an index past the end, so no row needs to be left out.
        return combine(emit, pair, group, lambda stacks, _: self._best(emit, stacks[0], stacks[1], 0), wanted=1)[0]

    def _by_all_reduce(self, emit: LocalEmitter, value: Local, index: Local, axes: Axes, size: int) -> Local:
        """Agree on the best value, then on its lowest index. No NaN travels, since fabrics differ on those."""
        index, is_number = emit.convert(index, _index_dtype(2 * size)), emit.compare("EQ", value, value)
        value = emit.select(is_number, value, identity(self.extremum, value.dtype))
        is_best = emit.compare("EQ", value, emit.op("all_reduce", value, axes=axes, reduction=self.extremum))
        rank = emit.select(is_number, emit.select(is_best, emit.binary("add", index, size), 2 * size), index)
        return emit.binary("remainder", emit.op("all_reduce", rank, axes=axes, reduction="min"), size)


def _search_type(x: TensorType, dim: int, dtype: DType) -> TensorType:
    result = _without(x, (dim,)).with_dtype(dtype)
    require(x.shape[dim], "the dimension is empty", "Search a dimension that has elements.")
    require(kind_of(x.dtype) != "c" and kind_of(dtype) in "iu", "it takes real values and gives integers")
    return result


def _search_rule(sig: Signature) -> Rule:
    factors, dim = tuple(range(sig.operands[0].rank)), sig.attrs["dim"]
    return Rule((factors,), (factors[:dim] + factors[dim + 1 :],), moves=frozenset([dim]))


def _search_kernel(extremum: str, x: Array, dim: int, dtype: DType) -> Array:
    return search(extremum, x, dim).squeeze(dim).astype(dtype)


for _extremum in ("max", "min"):
    register(
        _Search(
            f"arg{_extremum}",
            _search_type,
            functools.partial(_search_kernel, _extremum),
            rule=_search_rule,
            doc="Any layout. Along a sharded dimension, each shard's best value and its global index travel.",
        )
    )
