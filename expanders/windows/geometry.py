"""How a window slides along one dimension. Convolution, pooling and their gradients share it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from expanders.core.signature import require
from layouts import Array, Shape
from layouts.shards import ceil_div

Padding = tuple[tuple[int, int], ...]


class Span(NamedTuple):
    """Tap k of output o reads element i where o * stride + k * window_dilation == low + i * base_dilation.

    Where there is no such element it reads padding, or a hole between elements.
    """

    size: int
    window: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1

    @property
    def extent(self) -> int:
        """The length of the operand with its holes."""
        return dilated(self.size, self.base_dilation)

    @property
    def reach(self) -> int:
        """The length of the window with its holes."""
        return dilated(self.window, self.window_dilation)

    @property
    def outputs(self) -> int:
        padded = self.low + self.extent + self.high
        return (padded - self.reach) // self.stride + 1 if padded >= max(self.reach, 1) else 0

    @property
    def is_pointwise(self) -> bool:
        """Whether output i reads element i and nothing else."""
        return self[1:6] == (1, 1, 0, 0, 1)

    @property
    def meets_padding(self) -> bool:
        """Whether a tap may read padding or a hole."""
        end = (self.outputs - 1) * self.stride + self.reach - self.low
        return self.low > 0 or end > self.extent or self.base_dilation > 1

    @functools.lru_cache(4096)  # noqa: B019 (bounded)
    def products(self) -> int:
        """How many pairs of an output and a tap meet an element."""
        starts = np.arange(self.outputs) * self.stride - self.low
        total = 0
        for phase in range(min(self.base_dilation, self.window)):
            # The taps phase, phase + base_dilation... all meet elements, or all meet holes.
            first = starts + phase * self.window_dilation
            element = first[first % self.base_dilation == 0] // self.base_dilation
            taps = ceil_div(self.window - phase, self.base_dilation)
            lowest = np.maximum(-(element // self.window_dilation), 0)
            highest = np.minimum((self.size - 1 - element) // self.window_dilation, taps - 1)
            total += int(np.maximum(highest - lowest + 1, 0).sum())
        return total


def dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1 if size else 0


def checked_spans(
    sizes: Sequence[int], window: Sequence[int], strides: Shape, padding: Padding, base: Shape, taps: Shape
) -> list[Span]:
    require(
        all(len(attr) == len(sizes) for attr in (window, strides, padding, base, taps)),
        f"the window, strides, padding and dilations need {len(sizes)} entries each",
    )
    require(min((*strides, *base, *taps), default=1) > 0, "strides and dilations start at 1")
    rows = zip(sizes, window, strides, padding, base, taps, strict=True)
    return [Span(size, k, stride, low, high, b, t) for size, k, stride, (low, high), b, t in rows]


def span_attrs(spans: Sequence[Span], base: str, taps: str) -> dict[str, object]:
    """The attributes that say `spans`; `base` and `taps` are the op's names for the two dilations."""
    return {
        "strides": tuple([span.stride for span in spans]),
        "padding": tuple([(span.low, span.high) for span in spans]),
        base: tuple([span.base_dilation for span in spans]),
        taps: tuple([span.window_dilation for span in spans]),
    }


def spread(x: Array, spans: Sequence[Span], fill: Array | int) -> Array:
    """`x` with the holes and padding of `spans`, which describe its last dimensions."""
    if not any(span.low or span.high or span.base_dilation > 1 for span in spans):
        return x
    sizes = [max(span.low + span.extent + span.high, 0) for span in spans]
    result = np.full((*x.shape[: x.ndim - len(spans)], *sizes), fill, x.dtype)
    kept: list[Any] = [...]
    places: list[Any] = [...]
    for span, size in zip(spans, sizes, strict=True):
        step = span.base_dilation
        first = max(ceil_div(-span.low, step), 0)
        count = max(min(ceil_div(size - span.low, step), span.size) - first, 0)
        start = span.low + first * step
        kept.append(slice(first, first + count))
        places.append(slice(start, start + count * step, step))
    result[tuple(places)] = x[tuple(kept)]
    return result


def windows_of(x: Array, spans: Sequence[Span], fill: Array | int) -> Array:
    """A read-only view of shape (other dimensions, outputs, taps)."""
    x, lead = spread(x, spans, fill), x.ndim - len(spans)
    steps = list(zip(spans, x.strides[lead:], strict=True))
    shape = (*x.shape[:lead], *(span.outputs for span in spans), *(span.window for span in spans))
    outputs, taps = [span.stride * n for span, n in steps], [span.window_dilation * n for span, n in steps]
    return np.lib.stride_tricks.as_strided(x, shape, (*x.strides[:lead], *outputs, *taps), writeable=False)
