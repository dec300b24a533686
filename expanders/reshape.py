"""reshape.

Its dimensions fall into groups that hold the same elements on both sides, such as (8, 64) and (512,). The mesh
axes of a group take the leading digits of its flat index on either side, split into sub-axes where a dimension
ends. If they divide evenly on both sides the reshape is free, and otherwise the group is one range exchange.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from expanders.core.expander import ManyOptions, Price, Strategy
from expanders.core.factors import FactorExpander, Rule, linear_in
from expanders.core.options import NO_CHOICES, Choices, Options, assignments, uncontested_axes
from expanders.core.registry import register
from expanders.core.signature import Signature, require
from expanders.core.template import Local, LocalEmitter
from expanders.exchange import Held, exchange
from expanders.runs import Run, Want
from layouts import Array, Axes, Axis, Layout, Mesh, Shape, TensorType, group_size
from layouts.mesh import bits_of, disjoint, merged
from layouts.shards import ceil_div

MAX_RUNS = 16
"""How many separate runs of a group's flat index a device may hold, for the sake of even shards."""

Placement = tuple[Axes, ...]
"""The axes of each dimension on one side of a group."""


class Side(NamedTuple):
    """The dimensions of a group in the operand, or in the result."""

    dims: Shape
    sizes: Shape


Group = tuple[Side, Side]


def _reshape_type(x: TensorType, shape: Shape) -> TensorType:
    require(math.prod(shape) == x.size, "the number of elements would change")
    return x.with_shape(shape)


def reshape(x: Array, shape: Shape) -> Array:
    return x.reshape(shape)


@functools.cache
def _groups_of(before: Shape, after: Shape) -> tuple[Group, ...]:
    """The smallest groups, in order. A dimension of size 1 is in none, unless it faces another."""
    groups, i, j = [], 0, 0
    while i < len(before) and j < len(after) and 0 not in before:
        if (before[i] == 1) != (after[j] == 1):
            i, j = i + (before[i] == 1), j + (after[j] == 1)
            continue
        left, right, surplus = [i], [j], (before[i], after[j])
        while surplus[0] != surplus[1]:
            if surplus[0] < surplus[1]:
                i += 1
                left += [i] * (before[i] > 1)
                surplus = (surplus[0] * before[i], surplus[1])
            else:
                j += 1
                right += [j] * (after[j] > 1)
                surplus = (surplus[0], surplus[1] * after[j])
        groups.append((_side(before, left), _side(after, right)))
        i, j = i + 1, j + 1
    return tuple(groups)


def _side(shape: Shape, dims: list[int]) -> Side:
    return Side(tuple(dims), tuple([shape[d] for d in dims]))


def _place(axes: Axes, sizes: Shape, max_runs: int) -> Placement:
    """`axes` on the leading digits. A dimension that they do not divide is passed over within `max_runs`."""
    placed: list[list[Axis]] = [[] for _ in sizes]
    waiting, runs = list(axes), 1
    for d, room in enumerate(sizes[:-1]):
        while waiting and room > 1:
            if room % waiting[0].size == 0:
                placed[d].append(waiting.pop(0))
            elif waiting[0].size % room == 0:
                major, waiting[0] = waiting[0].split(room)
                placed[d].append(major)
            else:
                break
            room //= placed[d][-1].size
        runs *= room
        if runs > max_runs:
            placed[d], waiting = placed[d] + waiting, []
    placed[-1] += waiting
    return tuple(map(merged, placed))


def _is_even(placement: Placement, sizes: Shape) -> bool:
    return not any(size % group_size(axes) for axes, size in zip(placement, sizes, strict=True))


@functools.cache
def _placements(axes: Axes, sizes: Shape) -> tuple[Placement, ...]:
    """One run for each device; if that is uneven, also a few runs each where that is even."""
    if len(sizes) == 1:
        return ((axes,),)
    single, several = _place(axes, sizes, 1), _place(axes, sizes, MAX_RUNS)
    return (single, several) if single != several and _is_even(several, sizes) else (single,)


@functools.cache
def _is_free(axes: Axes, group: Group) -> bool:
    is_one_to_one = len(group[0].dims) == len(group[1].dims) == 1
    return is_one_to_one or all(_is_even(_placements(axes, sizes)[0], sizes) for _, sizes in group)


def _flat_choices(side: Side, options: Options) -> Choices:
    if len(side.dims) == 1:
        return options.dims[side.dims[0]]
    return _concatenations(tuple([options.dims[d] for d in side.dims]))


@functools.cache
def _concatenations(choices: tuple[Choices, ...]) -> Choices:
    """One choice or none from each dimension, in a row. The minor part of a split axis never leads."""
    found = set(choices[0])
    for later in choices[1:]:
        found |= {merged(first + axes) for first in found for axes in later if disjoint(first, axes)}
        found |= {axes for axes in later if axes[0].before == 1}
    return frozenset(found)


@functools.cache
def _spread(flat: Choices, sizes: Shape) -> list[Choices]:
    """What the choices for a group propose for each of its dimensions."""
    if len(sizes) == 1:
        return [flat]
    placements = [placement for axes in flat for placement in _placements(axes, sizes)]
    for first, *rest in placements.copy():
        # Six heads cannot be split four ways, but two ways is free.
        if len(first) == 1 and 1 < (major := math.gcd(first[0].size, sizes[0])) < first[0].size:
            placements.append(((first[0].split(major)[0],), *[()] * len(rest)))
    return [frozenset(filter(None, column)) for column in zip(*placements, strict=True)] or [NO_CHOICES] * len(sizes)


def _propose(sig: Signature, known: Options, side: int) -> ManyOptions:
    """What the options of the operand (side 0) or of the result propose for the other."""
    proposed: ManyOptions | None = sig.memo.get((side, known))
    if proposed is None:
        dims = [NO_CHOICES] * (sig.operands if side else sig.results)[0].rank
        for group in _groups(sig) if known.bits else ():
            if flat := _flat_choices(group[side], known):
                places, sizes = group[1 - side]
                for i, choices in enumerate(_spread(flat, sizes)):
                    dims[places[i]] = choices
        proposed = sig.memo[side, known] = (Options.of(known.mesh, dims),)
    return proposed


def _groups(sig: Signature) -> tuple[Group, ...]:
    return _groups_of(sig.operands[0].shape, sig.results[0].shape)


def _flat_axes(side: Side, layout: Layout) -> Axes:
    return layout.dims[side.dims[0]] if len(side.dims) == 1 else merged(sum([layout.dims[d] for d in side.dims], ()))


def _layouts(mesh: Mesh, rank: int, sides: Sequence[Side], flat: Sequence[Axes]) -> Iterator[Layout]:
    split = [(sides[i], axes) for i, axes in enumerate(flat) if axes]
    places = [d for side, _ in split for d in side.dims]
    for placements in itertools.product(*[_placements(axes, side.sizes) for side, axes in split]):
        dims: list[Axes] = [()] * rank
        for i, axes in enumerate(sum(placements, ())):
            dims[places[i]] = axes
        yield Layout.of(mesh, tuple(dims))


def unchanged_dims(sig: Signature) -> dict[int, int]:
    """Where each dimension that is a group of its own goes."""
    return {left.dims[0]: right.dims[0] for left, right in _groups(sig) if len(left.dims + right.dims) == 2}


def _rule(sig: Signature) -> Rule:
    operand = tuple(map(unchanged_dims(sig).get, range(sig.operands[0].rank)))
    return Rule((operand,), (tuple(range(sig.results[0].rank)),), linear=linear_in(0))


def _runs(side: Side, layout: Layout) -> list[list[Run]]:
    """For each device of a group, the runs of the flat index that make up its flattened shard."""
    counts = [layout.counts[d] for d in side.dims]
    last = max([k for k, count in enumerate(counts) if count > 1])
    inner = math.prod(side.sizes[last + 1 :])
    devices: list[list[Run]] = [[(0, 0, 0, 0)]]
    for k, (size, count) in enumerate(zip(side.sizes[: last + 1], counts, strict=False)):
        block, unit = ceil_div(size, count), inner if k == last else 1
        devices = [
            [
                ((at * block + j) * unit, held * unit, 0, (first * size + i * block + j) * unit)
                for at, _, _, first in runs
                for held in [min(block, size - i * block)]
                for j in range(min(held, 1) if k == last else held)
            ]
            for runs in devices
            for i in range(count)
        ]
    return devices


class _Reshape(FactorExpander):
    def is_view(self, sig: Signature) -> bool:
        """Whether it only adds and drops dimensions of size 1."""
        is_view: bool | None = sig.memo.get("is_view")
        if is_view is None:
            is_plain = all(len(left.dims + right.dims) == 2 for left, right in _groups(sig))
            is_view = sig.memo["is_view"] = is_plain and sig.results[0].size > 0
        return is_view

    def compute_layout_forward(self, sig: Signature, mesh: Mesh, operands: ManyOptions) -> ManyOptions:
        return _propose(sig, operands[0], 0)

    def compute_layout_backward(
        self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions
    ) -> ManyOptions:
        return _propose(sig, results[0], 1)

    def steady_axes(self, sig: Signature, options: ManyOptions) -> int:
        before, after = options
        for group in _groups(sig):
            if not all(_is_free(axes, group) for axes in _flat_choices(group[0], before)):
                return 0
        return uncontested_axes(before.dims) & uncontested_axes(after.dims)

    def offers(
        self, sig: Signature, mesh: Mesh, options: ManyOptions, must_divide: bool, firm: int
    ) -> tuple[Sequence[Strategy], Sequence[Price]]:
        return self.priced(sig, self.strategies(sig, mesh, options[:1], options[1:], firm), firm)

    def strategies(
        self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions, firm: int = 0
    ) -> list[Strategy]:
        if self.is_view(sig):
            return super().strategies(sig, mesh, operands, results)
        groups, ranks = _groups(sig), (sig.operands[0].rank, sig.results[0].rank)
        lefts, rights = [left for left, _ in groups], [right for _, right in groups]

        def under(flat: Sequence[Axes]) -> Iterator[tuple[Layout, Layout]]:
            return itertools.product(_layouts(mesh, ranks[0], lefts, flat), _layouts(mesh, ranks[1], rights, flat))

        choices = [_flat_choices(left, operands[0]) | _flat_choices(right, results[0]) for left, right in groups]
        ways = assignments(tuple(choices))
        busy = [flat for flat in ways if not firm & ~bits_of(sum(flat, ()))]
        found = [Strategy((a,), (b,)) for flat in busy or ways for a, b in under(flat)]
        for arriving in operands[0].pending:
            for pair in under([_flat_axes(left, arriving) for left in lefts]):
                a, b = (Layout.of(mesh, x.dims, arriving.partial, arriving.reduction) for x in pair)
                found.append(Strategy((a,), (b,)))
        return list(dict.fromkeys(found))

    def _misaligned(self, sig: Signature, strategy: Strategy) -> list[Group]:
        (layout,) = strategy.operands
        return [group for group in _groups(sig) if not _is_free(_flat_axes(group[0], layout), group)]

    def is_one_local_op(self, sig: Signature, strategy: Strategy) -> bool:
        before, after = strategy.operands[0].local_type(sig.operands[0]), strategy.results[0].local_type(sig.results[0])
        return before is not after and not self._misaligned(sig, strategy)

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        return Price(0, self.template(sig, strategy).traffic if self._misaligned(sig, strategy) else ())

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        (x,), (source,), (target,) = operands, strategy.operands, strategy.results
        shape, groups = target.local_shape(sig.results[0].shape), _groups(sig)
        if misaligned := self._misaligned(sig, strategy):
            x = emit.reshape(x, [math.prod([x.shape[d] for d in left.dims]) for left, _ in groups])
        for left, right in misaligned:
            owned = enumerate(_runs(left, source))
            spans = sorted([(first, count, owner, at) for owner, runs in owned for at, count, _, first in runs])
            want = Want(math.prod([shape[d] for d in right.dims]), _runs(right, target))
            (x,) = exchange(emit, [Held(x, spans)], groups.index((left, right)), _flat_axes(left, source), [want])
        return [emit.reshape(x, shape)]


register(
    _Reshape(
        "reshape",
        _reshape_type,
        reshape,
        rule=_rule,
        doc="Free where blocks line up, by sub-axes if need be. Elsewhere only the elements that change owner travel.",
    )
)
