"""Options: the candidate layouts of a value, kept per dimension so that they spread cheaply."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from layouts import Axes, Layout, Mesh, group_size
from layouts.mesh import bits_of, disjoint

Choices = frozenset[Axes]
NO_CHOICES: Choices = frozenset()
MAX_ASSIGNMENTS = 96


class Options:
    """For each dimension, the axis tuples proposed for it. No axes at all is implied.

    `pending` holds the partial layouts in which the value's producer can deliver it. Interned.
    """

    __slots__ = ("bits", "dims", "mesh", "pending")

    def __init__(self, mesh: Mesh, dims: tuple[Choices, ...], pending: tuple[Layout, ...]) -> None:
        self.mesh, self.dims, self.pending = mesh, dims, pending
        self.bits = 0  # of every axis that is proposed
        for choices in dims:
            if choices:
                self.bits |= proposed_bits(choices)

    @staticmethod
    def of(mesh: Mesh, dims: Iterable[Choices], pending: tuple[Layout, ...] = ()) -> Options:
        return _intern(mesh, tuple(dims), pending)

    @staticmethod
    @functools.cache
    def none(mesh: Mesh, rank: int) -> Options:
        return _intern(mesh, (NO_CHOICES,) * rank, ())

    @staticmethod
    @functools.cache
    def exactly(layout: Layout) -> Options:
        return Options.of(layout.mesh, (frozenset([axes]) if axes else NO_CHOICES for axes in layout.dims))

    def layouts(self) -> list[Layout]:
        """Every reduced layout that these options allow; the replicated one comes first."""
        return [Layout.of(self.mesh, dims) for dims in assignments(self.dims)]

    def __repr__(self) -> str:
        return f"Options({[sorted(choices) for choices in self.dims]}, pending={list(map(str, self.pending))})"


_intern = functools.cache(Options)


@functools.cache
def join(a: Options, b: Options) -> Options:
    return Options.of(a.mesh, map(frozenset.union, a.dims, b.dims))


@functools.cache
def proposed_bits(choices: Choices) -> int:
    return bits_of(sum(choices, ()))


def uncontested_axes(slots: Iterable[Choices], among: int = -1) -> int:
    """The bits of the axes `among` some that only one slot has, at the head of all its choices."""
    return _uncontested(tuple(filter(None, slots)), among)


@functools.cache
def _uncontested(slots: tuple[Choices, ...], among: int) -> int:
    seen = found = 0
    for slot in slots:
        bits = proposed_bits(slot)
        among, seen = among & ~(seen & bits), seen | bits
    for slot in slots:
        found |= _common_head(slot, among)
    return found


@functools.cache
def _common_head(choices: Choices, among: int) -> int:
    bits = 0
    for axis, *others in zip(*choices, strict=False):
        if not axis.bit & among or others.count(axis) < len(others):
            break
        bits |= axis.bit
    return bits


@functools.cache
def _with_prefixes(choices: Choices) -> list[Axes]:
    return sorted({axes[:n] for axes in choices for n in range(1, len(axes) + 1)})


@functools.cache
def assignments(choices: tuple[Choices, ...]) -> Sequence[tuple[Axes, ...]]:
    """Each way to give every slot one of its choices, or nothing, with no axis used twice.

    A choice is cut short where another slot takes its next axis. The empty assignment comes first. Past
    MAX_ASSIGNMENTS the finest ones are kept.
    """
    found: list[tuple[tuple[Axes, ...], Axes]] = [((), ())]
    has_prefixes = False
    for slot in choices:
        offers = _with_prefixes(slot)
        has_prefixes |= len(offers) > len(slot)
        found = [
            ((*chosen, axes), used + axes)
            for chosen, used in found
            for axes in ((), *offers)
            if not (axes and used) or disjoint(axes, used)
        ]
        if len(found) > MAX_ASSIGNMENTS:
            found[1:] = sorted(found[1:], key=lambda entry: -group_size(entry[1]))[: MAX_ASSIGNMENTS - 1]
    return [
        chosen
        for chosen, used in found
        if not has_prefixes or all(_is_needed(axes, slot, used) for axes, slot in zip(chosen, choices, strict=True))
    ]


def _is_needed(axes: Axes, slot: Choices, used: Axes) -> bool:
    n = len(axes)
    return not n or axes in slot or any(whole[:n] == axes and not disjoint(whole[n : n + 1], used) for whole in slot)
