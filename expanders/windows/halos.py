"""Divides a sliding window's work among devices, and moves what crosses their borders.

Along one dimension a window op ties three indices: an element, a tap and an output. The blocks of one of them, the
*anchor*, stay where they are. A second, the *follower*, is then needed a little beyond its own blocks, and the third is
whole. A follower that is an operand has its halo fetched; one that is the result has its overhang sent back.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from expanders.core.body import Body
from expanders.core.template import Local, LocalEmitter
from expanders.exchange import Held, clip, exchange, in_blocks
from expanders.runs import Run, Want, assemble, window
from expanders.windows.geometry import Span
from layouts import Axes, Layout, TensorType, group_size
from layouts.shards import ceil_div, identity

ELEMENTS, TAPS, OUTPUTS = range(3)
_MAX_SEPARATE_RANGES = 64


class Division(NamedTuple):
    """One dimension of a window op over `axes`. A device sees the anchor and the follower through *frames*."""

    axes: Axes
    local: Span  # the op on frames, the same on every device
    anchor_size: int
    leads: tuple[int, ...]  # where each device's block starts in its anchor frame
    size: int  # of the follower
    length: int  # of the follower's frame
    runs: tuple[tuple[Run, ...], ...]  # the follower's global ranges that each device's frame holds

    @property
    def foreign(self) -> int:
        """The most places of the follower that a device's frame holds outside its own block."""
        block = ceil_div(self.size, len(self.runs))
        return max(
            sum([n - max(min(first + n, (i + 1) * block) - max(first, i * block), 0) for _, n, _, first in runs])
            for i, runs in enumerate(self.runs)
        )

    def fetch(self, emit: LocalEmitter, x: Local, dim: int, fill: Local, is_whole: bool = False) -> Local:
        """The frame of an operand that follows, from its blocks, or from the whole of it."""
        held = in_blocks(x, dim, () if is_whole else self.axes, self.size)
        return exchange(emit, [held, Held(fill)], dim, self.axes, [_filled(self.runs, self.length)])[0]

    def blank_gaps(self, emit: LocalEmitter, frame: Local, dim: int, fill: Local) -> Local:
        """`frame` with `fill` wherever this device's frame holds none of the follower."""
        rows = [[(at, count, 0, at) for at, count, _, _ in runs] for runs in self.runs]
        return assemble(emit, [frame, fill], dim, self.axes, _filled(rows, self.length))

    def send_back(self, emit: LocalEmitter, frame: Local, dim: int, body: Body) -> Local:
        """The blocks of a result that follows, from frames that hold each device's share of its reduction."""
        n = len(self.runs)
        block = ceil_div(self.size, n)
        hops: dict[int, dict[int, list[Run]]] = defaultdict(dict)
        for sender, runs in enumerate(self.runs):
            shares = [(first, count, 0, sender * self.length + at) for at, count, _, first in runs]
            owners = {i for at, count, _, _ in shares for i in range(at // block, ceil_div(at + count, block))}
            for owner in sorted(owners):
                hops[owner - sender][owner] = clip(shares, owner * block, block)
        lows, wants = [], []
        for parts in hops.values():
            low, high = _hull(parts.values())
            lows.append(low)
            wants.append(_filled([clip(parts.get(i, ()), low, high - low) for i in range(n)], high - low))
        neutral = emit.constant(identity(body.reduction, frame.dtype))
        sources = [in_blocks(frame, dim, self.axes, n * self.length), Held(neutral)]
        arrived = zip(exchange(emit, sources, dim, self.axes, wants), lows, strict=True)
        blocks = [emit.pad_dim(x, dim, low, block - low - x.shape[dim], neutral) for x, low in arrived]
        if not blocks:
            return emit.broadcast(neutral, frame.type.with_dim(dim, block).shape, ())
        return functools.reduce(lambda a, b: body.inline(emit, [a, b])[0], blocks)

    def place(self, emit: LocalEmitter, frame: Local, dim: int, fill: Local) -> Local:
        """The whole of a result that follows, with `fill` outside this device's frame."""
        rows = [[(first, count, 0, at) for at, count, _, first in runs] for runs in self.runs]
        return assemble(emit, [frame, fill], dim, self.axes, _filled(rows, self.size))

    def frame_anchor(self, emit: LocalEmitter, x: Local, dim: int, fill: Local) -> Local:
        """The frame of an operand that is the anchor, with `fill` in place of its padding."""
        block = x.shape[dim]
        counts = (min(self.anchor_size - i * block, block) for i in range(len(self.leads)))
        rows = [[(lead, count, 0, 0)] if count > 0 else [] for lead, count in zip(self.leads, counts, strict=True)]
        return assemble(emit, [x, fill], dim, self.axes, _filled(rows, block + max(self.leads)))

    def unframe_anchor(self, emit: LocalEmitter, frame: Local, dim: int) -> Local:
        """The block of a result that is the anchor."""
        return window(emit, frame, dim, self.axes, self.leads, frame.shape[dim] - max(self.leads))


Divisions = dict[int, Division]
"""By the follower's dimension, in rising order, so that ops with the same halo emit the same steps and share them."""


@functools.lru_cache(maxsize=4096)
def divide(span: Span, axes: Axes, anchor: int, follower: int, reverse: bool = False) -> Division:
    """Divide a span with no empty side. With `reverse`, the taps are stored last first."""
    other, n, sizes = 3 - anchor - follower, group_size(axes), [span.size, span.window, span.outputs]
    steps = [-span.base_dilation, -span.window_dilation if reverse else span.window_dilation, span.stride]
    # Indices that meet satisfy f * follower == base - a * anchor - g * other, with f positive.
    sign = 1 if steps[follower] > 0 else -1
    a, f, g = (sign * steps[role] for role in (anchor, follower, other))
    base, last = sign * (span.low - reverse * (span.reach - 1)), sizes[other] - 1

    # Every device runs one op, so each anchor frame starts at the same phase of the follower's step.
    block, period = ceil_div(sizes[anchor], n), f // math.gcd(a, f)
    leads = tuple([i * block % period if i * block < sizes[anchor] else 0 for i in range(n)])
    width = block + max(leads)

    # Where the third index strides past a whole block's range, the gaps are left out of the frame.
    dense, groups = g, [(0, last)]
    if f == 1 and abs(g) > abs(a) * (width - 1) + 1 and last < _MAX_SEPARATE_RANGES:
        dense, groups = (abs(a) * (width - 1) + 1) * (g // abs(g)), [(t, t) for t in range(last + 1)]

    rows: list[list[Run]] = [[] for _ in range(n)]
    for i, start in enumerate(range(0, sizes[anchor], block)):
        near, far = sorted([a * start, a * (min(start + block, sizes[anchor]) - 1)])
        for low, high in groups:
            first = max(ceil_div(base - far - max(g * low, g * high), f), 0)
            end = min((base - near - min(g * low, g * high)) // f + 1, sizes[follower])
            if first < end:
                rows[i].append((first + a * (start - leads[i]) // f + (g - dense) * low, end - first, 0, first))
        rows[i].sort()
    origin, limit = _hull(rows)
    runs = tuple([tuple(clip(row, origin, limit - origin)) for row in rows])

    local, steps[other] = sizes.copy(), dense
    local[anchor], local[follower] = width, limit - origin
    framed = Span(local[ELEMENTS], local[TAPS], abs(steps[OUTPUTS]), 0, 0, abs(steps[ELEMENTS]), abs(steps[TAPS]))
    low = sign * (base - f * origin) + reverse * (framed.reach - 1)
    high = (local[OUTPUTS] - 1) * framed.stride + framed.reach - low - framed.extent
    framed = framed._replace(low=low, high=high)
    return Division(axes, framed, sizes[anchor], leads, sizes[follower], limit - origin, runs)


def border_bytes(whole: TensorType, layout: Layout, divisions: Divisions) -> int:
    """About what the follower `whole` sends, fetched or sent back: enough to choose between algorithms."""
    shape, total = list(layout.local_shape(whole.shape)), 0
    for dim, division in divisions.items():
        total += division.foreign * math.prod(shape[:dim] + shape[dim + 1 :])
        shape[dim] = division.length
    return total * whole.dtype.itemsize


def without_hints(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """`attrs` less what `simplify` adds to help choose an algorithm.

    `halo_share` is the part of the operand's halo that this op pays for, where others fetch the same one.
    `zero_init` says that the initial value of a reduce_window is known to be zero.
    """
    return {name: value for name, value in attrs.items() if name not in ("halo_share", "zero_init")}


def _hull(rows: Iterable[Sequence[Run]]) -> tuple[int, int]:
    """The least range that holds every run; never empty."""
    ends = [end for row in rows for at, count, _, _ in row for end in (at, at + count)]
    return min(ends, default=0), max(ends, default=1)


def _filled(rows: Sequence[Sequence[Run]], length: int) -> Want:
    """`rows`, with source 1 in every gap."""
    filled: list[list[Run]] = []
    for row in rows:
        runs, reached = [], 0
        for run in (*row, (length, 0, 0, 0)):
            runs += [(reached, run[0] - reached, 1, 0), run]
            reached = run[0] + run[1]
        filled.append([run for run in runs if run[1]])
    return Want(length, filled)
