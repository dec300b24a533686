"""select_and_scatter, the gradient of max pooling.

`padded_select_and_scatter` takes one more operand, a scalar that fills the padding. There padding can be selected,
and what it receives is dropped. It stands for pad, select_and_scatter and slice, whose odd sizes shard badly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from expanders.core.body import Body
from expanders.core.expander import ManyOptions, Strategy
from expanders.core.factors import FactorExpander, Rule
from expanders.core.registry import register
from expanders.core.signature import Signature, require
from expanders.core.template import Local, LocalEmitter
from expanders.scans import body_ufunc
from expanders.windows.geometry import Span, windows_of
from expanders.windows.halos import ELEMENTS, OUTPUTS, Divisions, border_bytes
from expanders.windows.pooling import divide_dims, local_spans, sliding_factors, window_spans
from layouts import Array, Layout, Mesh, TensorType
from layouts.shards import identity

_MAX_UNROLLED_TAPS = 127  # and so a tap's number fits in one byte
_NONE = -1


def _infer(
    x: TensorType, source: TensorType, *scalars: TensorType, select: Body, scatter: Body, **attrs: Any
) -> TensorType:
    outputs = tuple(span.outputs for span in window_spans(x.shape, attrs))
    require(source.shape == outputs, f"the source needs one element for each of the {list(outputs)} windows")
    require(scalars and not any(scalar.rank for scalar in scalars), "the initial value is not a scalar")
    require(len(select.args) == len(scatter.args) == 2, "`select` and `scatter` each take two scalars")
    return x.with_dtype(scatter.args[0])


def select_and_scatter(
    x: Array, source: Array, init: Array, fill: Array | None = None, *, select: Body, scatter: Body, **attrs: Any
) -> Array:
    spans, dtype = window_spans(x.shape, attrs), scatter.args[0]
    values = windows_of(x, spans, np.zeros((), x.dtype) if fill is None else fill)
    places = windows_of(np.arange(x.size).reshape(x.shape), spans, _NONE if fill is None else x.size)
    best, chosen = np.zeros(source.shape, x.dtype), np.full(source.shape, _NONE)
    for tap in np.ndindex(*attrs["window"]):
        value, place = values[(..., *tap)], places[(..., *tap)]
        take = (place != _NONE) & ((chosen == _NONE) | ~select.run(best, value)[0])
        best, chosen = np.where(take, value, best), np.where(take, place, chosen)
    result, inside = np.full(x.size, init, dtype), (chosen != _NONE) & (chosen < x.size)
    targets, updates = chosen[inside], source[inside].astype(dtype, copy=False)
    if ufunc := body_ufunc(scatter):
        ufunc.at(result, targets, updates)
        return result.reshape(x.shape)
    while targets.size:  # each round applies the earliest update that is left for every element
        hit, first = np.unique(targets, return_index=True)
        result[hit] = scatter.run(result[hit], updates[first])[0]
        targets, updates = np.delete(targets, first), np.delete(updates, first)
    return result.reshape(x.shape)


def _spans(sig: Signature) -> list[Span]:
    return window_spans(sig.operands[0].shape, sig.attrs)


def _rule(sig: Signature) -> Rule:
    (factors, slides), reduction = sliding_factors(_spans(sig)), sig.attrs["scatter"].reduction
    linear = ((reduction, (1, 2)),) if reduction and sig.operands[1].dtype == sig.results[0].dtype else ()
    return Rule((factors, factors, *[()] * (len(sig.operands) - 2)), (factors,), linear=linear, moves=slides)


def _can_send_back(sig: Signature, layout: Layout) -> bool:
    """Sums can be split, but no value in a halo can stand for padding that must never be selected."""
    skips_padding = len(sig.operands) == 3 and any(
        axes and span.meets_padding for span, axes in zip(_spans(sig), layout.dims, strict=True)
    )
    return bool(sig.attrs["scatter"].reduction) and not skips_padding


def _can_unroll(sig: Signature) -> bool:
    return math.prod(sig.attrs["window"]) <= _MAX_UNROLLED_TAPS


class _SelectAndScatter(FactorExpander):
    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        found, slides = super().strategies(sig, mesh, operands, results), self.rule_of(sig).moves
        if _can_unroll(sig):
            return found
        return [s for s in found if _can_send_back(sig, x := s.operands[0]) or not any(x.dims[d] for d in slides)]

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        (x, source, init, *fill), spans, layout = operands, _spans(sig), strategy.operands[0]
        halos = divide_dims(spans, layout, OUTPUTS, ELEMENTS)
        if not halos:
            return [_run_locally(emit, sig, spans, *operands)]
        for dim, halo in halos.items():
            x = halo.fetch(emit, x, dim, fill[0] if fill else emit.constant(0, x.dtype))
        windows = divide_dims(spans, layout, ELEMENTS, OUTPUTS)
        choices = sum(border_bytes(t, layout, windows) for t in (sig.operands[1], sig.operands[1].with_dtype("int8")))
        sums = border_bytes(sig.results[0], layout, halos)
        if _can_unroll(sig) and (not _can_send_back(sig, layout) or choices < sums):
            return [_scatter_choices(emit, sig, windows, _choose(emit, sig, halos, x, *fill), source, init)]
        scatter: Body = sig.attrs["scatter"]
        source, init = (emit.convert(value, scatter.args[0]) for value in (source, init))
        neutral = emit.constant(identity(scatter.reduction, source.dtype))
        for dim, halo in halos.items():
            source = halo.frame_anchor(emit, source, dim, neutral)
        result = _run_locally(emit, sig, local_spans(spans, halos), x, source, neutral, *fill)
        for dim, halo in reversed(halos.items()):
            result = halo.send_back(emit, result, dim, scatter)
        return scatter.inline(emit, [init, result])


def unrolled(emit: LocalEmitter, sig: Signature, x: Local, source: Local, init: Local) -> Local | None:
    """The op on whole operands as a select for each tap, if it has few enough."""
    return _scatter_choices(emit, sig, {}, _choose(emit, sig, {}, x), source, init) if _can_unroll(sig) else None


def _pad(emit: LocalEmitter, x: Local, fill: Local, padding: Sequence[tuple[int, int]]) -> Local:
    if not any(low or high for low, high in padding):
        return x
    lows, highs = zip(*padding, strict=True)
    return emit.op("pad", x, fill, low=lows, high=highs, interior=(0,) * x.rank)


def _run_locally(
    emit: LocalEmitter, sig: Signature, spans: list[Span], x: Local, source: Local, init: Local, *fill: Local
) -> Local:
    padding = tuple([(span.low, span.high) for span in spans])
    if not fill:
        return emit.op("select_and_scatter", x, source, init, **{**sig.attrs, "padding": padding})
    attrs = {**sig.attrs, "padding": ((0, 0),) * x.rank}
    result = emit.op("select_and_scatter", _pad(emit, x, fill[0], padding), source, init, **attrs)
    return _pad(emit, result, emit.convert(init, result.dtype), [(-low, -high) for low, high in padding])


def _choose(emit: LocalEmitter, sig: Signature, halos: Divisions, x: Local, *fill: Local) -> Local:
    """The number of the tap that each of this device's windows selects, from the frame `x`."""
    spans = [span._replace(size=size) for span, size in zip(local_spans(_spans(sig), halos), x.shape, strict=True)]
    padding, real = [(span.low, span.high) for span in spans], None
    if not fill and any(span.meets_padding for span in _spans(sig)):
        real, outside = emit.full(x.shape, True, bool), emit.constant(False)
        for dim, halo in halos.items():
            real = halo.blank_gaps(emit, real, dim, outside)
        real = _pad(emit, real, outside, padding)
    x = _pad(emit, x, fill[0] if fill else emit.constant(0, x.dtype), padding)
    best, chosen = x, emit.constant(_NONE, np.int8)
    for number, tap in enumerate(np.ndindex(*sig.attrs["window"])):
        limit = tuple([k + (span.outputs - 1) * span.stride + 1 for k, span in zip(tap, spans, strict=True)])
        where = {"start": tap, "limit": limit, "strides": sig.attrs["strides"]}
        value = emit.op("slice", x, **where)
        keep = sig.attrs["select"].inline(emit, [best, value])[0] if number else emit.full(value.shape, False, bool)
        if real:
            keep = emit.op("and", keep, emit.compare("NE", chosen, _NONE))
            keep = emit.select(emit.op("slice", real, **where), keep, True)
        best, chosen = emit.select(keep, best, value) if number else value, emit.select(keep, chosen, number)
    return chosen


def _scatter_choices(
    emit: LocalEmitter, sig: Signature, windows: Divisions, chosen: Local, source: Local, init: Local
) -> Local:
    """Each device fetches the source and the choice of every window that meets its block, and scatters them itself."""
    scatter: Body = sig.attrs["scatter"]
    for dim, division in windows.items():
        source = division.fetch(emit, source, dim, emit.constant(0, source.dtype))
        chosen = division.fetch(emit, chosen, dim, emit.constant(_NONE, chosen.dtype))
    spans, source = local_spans(_spans(sig), windows), emit.convert(source, scatter.args[0])
    shape = [n if span.is_pointwise else span.size for span, n in zip(spans, source.shape, strict=True)]
    result, holes = emit.convert(init, source.dtype), tuple([span.stride - 1 for span in spans])
    # An element meets its windows in order when their taps run backwards.
    for number, tap in reversed(list(enumerate(np.ndindex(*sig.attrs["window"])))):
        lows = tuple([k - span.low for k, span in zip(tap, spans, strict=True)])
        sides = zip(shape, lows, source.shape, holes, strict=True)
        highs = tuple([size - low - n - (n - 1) * gap for size, low, n, gap in sides])
        hit, update = (
            emit.op("pad", value, emit.constant(0, value.dtype), low=lows, high=highs, interior=holes)
            for value in (emit.compare("EQ", chosen, number), source)
        )
        result = emit.select(hit, scatter.inline(emit, [result, update])[0], result)
    for dim, division in windows.items():
        result = division.unframe_anchor(emit, result, dim)
    return result


for _kind, _doc in {
    "select_and_scatter": "Any layout. The operand's halo travels, as in the pooling itself. Then the sums on the halo "
    "go back, or the border windows' sources and choices go forward, whichever is less.",
    "padded_select_and_scatter": "A pad, select_and_scatter and slice in one. Shards as select_and_scatter does.",
}.items():
    register(_SelectAndScatter(_kind, _infer, select_and_scatter, rule=_rule, doc=_doc))
