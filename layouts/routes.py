"""The relayout planner: the collectives that turn one layout into another, whatever the shape.

An index along a dimension is a number in mixed radix, and a layout hands its leading *digits* to mesh axes.
Once both layouts are cut into the same digits, a move takes at most one pass of each kind, in the order
that keeps the shard smallest: slice, reduce, all-to-all, permute, gather. An all-to-all and a permute on a small
group fuse into a *deal*, which permutes each piece straight to its last owner.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from layouts.layout import Layout
from layouts.mesh import Axes, Axis, group_size, merged

Digit = tuple[int, int]  # dimension, and place from the major end
Change = tuple[Axes, Axes]  # the axes that a dimension has, and those that it is to have

MAX_DEAL = 8  # the most permutes that may stand in for an all-to-all and a permute


class Cut(NamedTuple):
    """View local dimension `dim` as (outer, rest); `axes` split or join the rest."""

    dim: int
    outer: int
    axes: Axes


class Step(NamedTuple):
    kind: str  # all_scatter, reduce_scatter, all_reduce, all_to_all, collective_permute, deal, all_gather, to_partial
    axes: Axes
    shares: tuple[float, ...] = ()  # for each collective, the bytes that one device sends over those of its first shard
    splits: tuple[Cut, ...] = ()  # applied in order
    joins: tuple[Cut, ...] = ()
    target: Axes = ()  # of a permute: index i over `axes` sends to index i over `target`
    # In a deal the axes of `splits` lead `axes`, and device (i, rest) sends its piece k to (k, rest) over `target`.


class Route(NamedTuple):
    steps: tuple[Step, ...]
    multiples: tuple[int, ...]  # the steps need each dimension padded to a multiple of this


def wire_factor(kind: str, n: int) -> float:
    """Bytes that one device of a group of `n` sends, over the bytes of its operand."""
    if kind == "all_gather":
        return n - 1
    if kind == "collective_permute":
        return 1
    return (2 if kind == "all_reduce" else 1) * (n - 1) / n


@functools.cache
def route(source: Layout, target: Layout) -> Route:
    multiples = tuple(map(math.lcm, source.counts, target.counts))
    steps = _of_changed_dims(source, target)
    if steps is None:
        return Route(tuple(_by_primes(source, target)), multiples)
    dims = [d for d, held in enumerate(source.dims) if held != target.dims[d]]

    def renumbered(cuts: tuple[Cut, ...]) -> tuple[Cut, ...]:
        return cuts and tuple([Cut(dims[k], outer, axes) for k, outer, axes in cuts])

    placed = [Step(s.kind, s.axes, s.shares, renumbered(s.splits), renumbered(s.joins), s.target) for s in steps]
    return Route(tuple(placed), multiples)


@functools.cache
def route_shares(source: Layout, target: Layout) -> list[tuple[Axes, float]]:
    """The axes and share of each collective of `route`, which is all that a price needs."""
    if not source.bits and not source.partial:
        return []
    steps = _of_changed_dims(source, target)
    if steps is None:
        steps = route(source, target).steps
    return [(step.axes, share) for step in steps for share in step.shares]


def _of_changed_dims(source: Layout, target: Layout) -> tuple[Step, ...] | None:
    """Steps whose cuts count only the dimensions that change, so that tensors of any rank share the work."""
    changes = tuple([(held, target.dims[d]) for d, held in enumerate(source.dims) if held != target.dims[d]])
    return _by_digits(changes, source.partial, target.partial, source.reduction == target.reduction)


def _common_digits(changes: tuple[Change, ...]) -> tuple[list[Axes], list[Axes]] | None:
    """Both sides of the dimensions and, last, of the partial axes, cut so that they line up; None if they cannot."""
    first, second = [held for held, _ in changes], [wanted for _, wanted in changes]
    while misfit := _misfit(first, second):
        axis, major = misfit
        if major == 1 or axis.size % major:
            return None
        parts = axis.split(major)
        for side in (first, second):
            for d, axes in enumerate(side):
                if axis in axes:
                    i = axes.index(axis)
                    side[d] = axes[:i] + parts + axes[i + 1 :]
    return first, second


def _misfit(first: list[Axes], second: list[Axes]) -> tuple[Axis, int] | None:
    """An axis to split, and the size of its major part (1 if no split helps)."""
    others = sum(second, ())
    for a in sum(first, ()):
        for b in others:
            if a.bit == b.bit and a is not b and a.overlaps(b):
                if a.before == b.before:
                    return (a, b.size) if a.size > b.size else (b, a.size)
                low, high = (a, b) if a.before < b.before else (b, a)
                return low, 1 if high.before % low.before else high.before // low.before
    for d, held in enumerate(first[:-1]):
        for a, b in zip(held, second[d], strict=False) if held and second[d] else ():
            if a.size != b.size:
                return a if a.size > b.size else b, math.gcd(a.size, b.size)
    return None


@functools.cache
def _by_digits(
    changes: tuple[Change, ...], pending: Axes, stays: Axes, same_reduction: bool
) -> tuple[Step, ...] | None:
    aligned = _common_digits((*changes, (pending, stays)))
    if aligned is None:
        return None
    (*before, pending), (*after, stays) = aligned
    kept = [axis for axis in pending if axis in stays and same_reduction]
    move = _Move(before, after)
    move.fill_wanted_digits([axis for axis in pending if axis not in kept])
    move.permute_and_gather()
    if fresh := [axis for axis in stays if axis not in kept]:
        move.steps.append(Step("to_partial", merged(fresh)))
    return tuple(move.steps)


class _Move:
    """Tracks which axis holds each digit while the steps are chosen."""

    def __init__(self, before: list[Axes], after: list[Axes]) -> None:
        self.held = {(d, k): axis for d, axes in enumerate(before) for k, axis in enumerate(axes)}
        self.wanted = {(d, k): axis for d, axes in enumerate(after) for k, axis in enumerate(axes)}
        self.digits = self.held | self.wanted
        self.size = 1.0  # of a shard, over its size at the start
        self.traded: list[Axis] = []
        self.steps: list[Step] = []

    def fill_wanted_digits(self, to_reduce: list[Axis]) -> None:
        """Give every wanted digit that is still local to some axis of its size."""
        place = {axis: digit for digit, axis in self.held.items()}
        sliced: list[tuple[Digit, Axis]] = []
        scattered, traded = sliced.copy(), sliced.copy()
        for digit, axis in self.wanted.items():
            if digit in self.held:
                continue
            # An axis that is busy on another wanted digit is swapped in later, by the permute.
            while axis in place and place[axis] in self.wanted:
                axis = self.wanted[place[axis]]
            if axis in place:
                traded.append((digit, axis))
            else:
                (scattered if axis in to_reduce else sliced).append((digit, axis))
        for kind, moves in (("all_scatter", sliced), ("reduce_scatter", scattered)):
            for cut in _joined([self._take(digit, axis) for digit, axis in moves]) if moves else ():
                self._add(kind, cut.axes, splits=(cut,))
                self.size /= group_size(cut.axes)
        if rest := [axis for axis in to_reduce if axis not in self.held.values()]:
            self._add("all_reduce", merged(rest))
        if traded:
            splits = _joined([self._take(digit, axis) for digit, axis in traded])
            joins = self._release([place[axis] for _, axis in traded])
            self.traded = [axis for _, axis in traded]
            self._add("all_to_all", merged(self.traded), splits=splits, joins=joins)

    def permute_and_gather(self) -> None:
        if self.held == self.wanted:
            return
        final, home = dict(self.wanted), {axis: digit for digit, axis in self.wanted.items()}
        spare = [digit for digit in self.held if digit not in self.wanted]
        for digit in spare:
            axis = self.held[digit]
            while axis in home:
                axis = self.held[home[axis]]
            final[digit] = axis
        if changed := [digit for digit in final if final[digit] is not self.held[digit]]:
            old, new = [self.held[digit] for digit in changed], [final[digit] for digit in changed]
            old, new = old + [a for a in new if a not in old], new + [a for a in old if a not in new]
            self._permute(dict(zip(old, new, strict=True)))
        self.held = final
        for cut in self._release(spare):
            self._add("all_gather", cut.axes, joins=(cut,))
            self.size *= group_size(cut.axes)

    def _permute(self, successors: dict[Axis, Axis]) -> None:
        pieces = group_size(self.traded)
        if not 1 < pieces <= MAX_DEAL:
            self._add("collective_permute", merged(successors), target=merged(successors.values()))
            return
        order, trade = list(dict.fromkeys([*self.traded, *successors])), self.steps.pop()
        target = merged([successors.get(axis, axis) for axis in order])
        self.steps.append(
            Step("deal", merged(order), (self.size / pieces,) * pieces, trade.splits, trade.joins, target)
        )

    def _cut(self, digit: Digit, axis: Axis) -> Cut:
        dim, place = digit
        outer = group_size([self.digits[dim, k] for k in range(place) if (dim, k) not in self.held])
        return Cut(dim, outer, (axis,))

    def _take(self, digit: Digit, axis: Axis) -> Cut:
        self.held[digit] = axis
        return self._cut(digit, axis)

    def _release(self, digits: list[Digit]) -> tuple[Cut, ...]:
        """Make `digits` local, minor ones first."""
        cuts = [self._cut(digit, self.held.pop(digit)) for digit in sorted(digits, reverse=True)]
        return _joined(cuts[::-1])[::-1]

    def _add(
        self, kind: str, axes: Axes, splits: tuple[Cut, ...] = (), joins: tuple[Cut, ...] = (), target: Axes = ()
    ) -> None:
        shares = () if kind == "all_scatter" else (wire_factor(kind, group_size(axes)) * self.size,)
        self.steps.append(Step(kind, axes, shares, splits, joins, target))


def _joined(cuts: list[Cut]) -> tuple[Cut, ...]:
    result: list[Cut] = []
    for cut in cuts:
        if result and result[-1][:2] == cut[:2]:
            result[-1] = Cut(cut.dim, cut.outer, merged(result[-1].axes + cut.axes))
        else:
            result.append(cut)
    return tuple(result)


def prime_axes(axes: Axes) -> list[Axis]:
    result = []
    for axis in axes:
        while (p := next(p for p in range(2, axis.size + 1) if axis.size % p == 0)) < axis.size:
            major, axis = axis.split(p)
            result.append(major)
        result.append(axis)
    return result


def _pop_sized(axes: list[Axis], size: int) -> Axis | None:
    return next((axes.pop(i) for i in reversed(range(len(axes))) if axes[i].size == size), None)


def _by_primes(source: Layout, target: Layout) -> list[Step]:
    """For digits that do not line up (2 blocks against 3): fix each dimension's count one prime at a time."""
    mesh = source.mesh
    steps = list(route(source, source.reduced()).steps) if source.partial else []
    dims = [prime_axes(axes) for axes in source.dims]
    idle = prime_axes(mesh.complement(source.axes))
    current = source.reduced()

    def hop(new_dims: list[list[Axis]], by_permute: bool = False) -> None:
        nonlocal current
        old, current = current, Layout.of(mesh, tuple(map(merged, new_dims)))
        size = source.shards / old.shards
        if not by_permute:
            steps.extend(s._replace(shares=tuple(x * size for x in s.shares)) for s in route(old, current).steps)
        elif old is not current:
            order, new_order = (merged(x.axes + mesh.complement(x.axes)) for x in (old, current))
            steps.append(Step("collective_permute", order, (size,), target=new_order))

    for d, count in enumerate(target.counts):
        for prime in prime_axes(target.dims[d]):
            p = prime.size
            if count // math.gcd(count, group_size(dims[d])) % p:
                continue
            axis = _pop_sized(idle, p)
            if axis is None:
                surplus = (group_size(a) // math.gcd(group_size(a), n) for a, n in zip(dims, target.counts))  # noqa: B905
                donor = dims[next(i for i, extra in enumerate(surplus) if extra % p == 0)]
                donor.sort(key=lambda axis: axis.size == p)
                hop(dims, by_permute=True)
                axis = donor.pop()
            dims[d].append(axis)
            hop(dims)
    unused = prime_axes(mesh.complement(target.axes))
    final = [list(axes) for axes in target.dims]
    for held, axes in zip(dims, final, strict=True):
        for prime in held:
            if group_size(held) // group_size(axes) % prime.size == 0 and (extra := _pop_sized(unused, prime.size)):
                axes.append(extra)
    hop(final, by_permute=True)
    hop([list(axes) for axes in target.dims])
    return [*steps, Step("to_partial", target.partial)] if target.partial else steps
