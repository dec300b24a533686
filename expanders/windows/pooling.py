"""reduce_window: pooling by any body, over any number of operands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from expanders.core.body import Body
from expanders.core.expander import ManyOptions, Strategy
from expanders.core.factors import FactorExpander, Factors, Rule
from expanders.core.registry import register
from expanders.core.signature import Signature, require
from expanders.core.template import Local, LocalEmitter
from expanders.scans import body_ufunc
from expanders.windows.geometry import Span, checked_spans, span_attrs, windows_of
from expanders.windows.halos import ELEMENTS, OUTPUTS, Divisions, border_bytes, divide, without_hints
from layouts import Array, Layout, Mesh, Shape, TensorType
from layouts.shards import ceil_div, identity


def window_spans(shape: Shape, attrs: Mapping[str, Any]) -> list[Span]:
    ones = (1,) * len(shape)
    require(min(attrs["window"], default=1) > 0, "a window holds at least one element")
    dilations = attrs.get("base_dilation", ones), attrs.get("window_dilation", ones)
    return checked_spans(shape, attrs["window"], attrs["strides"], attrs["padding"], *dilations)


def _reduce_window_types(*operands: TensorType, body: Body, **attrs: Any) -> list[TensorType]:
    count = len(body.results)
    xs, inits = operands[:count], operands[count:]
    require(len(operands) == len(body.args) == 2 * count, "the body does not fit the number of operands")
    require(all(x.shape == xs[0].shape for x in xs), "the operands differ in shape")
    require(not any(init.rank for init in inits), "an initial value is not a scalar")
    shape = [span.outputs for span in window_spans(xs[0].shape, attrs)]
    return [TensorType(shape, dtype) for dtype in body.args[:count]]


def _fold_last(views: Sequence[Array], body: Body) -> list[Array]:
    """Reduce the last dimension in order, by joining neighbours."""
    parts, tails = list(views), []
    while (size := parts[0].shape[-1]) > 1:
        if size % 2:
            tails.append([x[..., -1] for x in parts])
        parts = body.run(*[x[..., : size - 1 : 2] for x in parts], *[x[..., 1::2] for x in parts])
    total = [x[..., 0] for x in parts]
    for tail in reversed(tails):
        total = body.run(*total, *tail)
    return total


def reduce_window(*operands: Array, body: Body, **attrs: Any) -> Array | tuple[Array, ...]:
    count = len(body.results)
    typed = [np.asarray(x).astype(dtype, copy=False) for x, dtype in zip(operands, body.args, strict=True)]
    spans, inits = window_spans(typed[0].shape, attrs), typed[count:]
    views = [windows_of(x, spans, init) for x, init in zip(typed[:count], inits, strict=True)]
    total = [np.broadcast_to(init, [span.outputs for span in spans]) for init in inits]
    window = attrs["window"]
    if math.prod(window) <= max(total[0].size // 16, 16):
        for tap in np.ndindex(*window):
            total = body.run(*total, *[view[(..., *tap)] for view in views])
    elif ufunc := body_ufunc(body):
        total = body.run(*total, ufunc.reduce(views[0], tuple(range(-len(spans), 0)), views[0].dtype))
    else:
        for _ in window:
            views = _fold_last(views, body)
        total = body.run(*total, *views)
    return total[0] if count == 1 else tuple(total)


def sliding_factors(spans: Sequence[Span]) -> tuple[Factors, frozenset[int]]:
    """One factor for each dimension, and those along which the window slides. An empty side shards nothing there."""
    slides = frozenset(d for d, span in enumerate(spans) if not span.is_pointwise)
    is_empty = not all(span.size and span.outputs for span in spans)
    return tuple([None if is_empty and d in slides else d for d in range(len(spans))]), slides


def divide_dims(spans: Sequence[Span], layout: Layout, anchor: int, follower: int) -> Divisions:
    pairs = enumerate(zip(spans, layout.dims, strict=True))
    return {d: divide(span, axes, anchor, follower) for d, (span, axes) in pairs if axes and not span.is_pointwise}


def local_spans(spans: Sequence[Span], divisions: Divisions) -> list[Span]:
    return [divisions[d].local if d in divisions else span for d, span in enumerate(spans)]


def _rule(sig: Signature) -> Rule:
    factors, slides = sliding_factors(window_spans(sig.operands[0].shape, sig.attrs))
    count, reduction = len(sig.results), _reduction(sig)
    linear = ((reduction, (0, 1)),) if reduction else ()
    return Rule((factors,) * count + ((),) * count, (factors,) * count, linear=linear, moves=slides)


def _reduction(sig: Signature) -> str:
    body: Body = sig.attrs["body"]
    return body.reduction if all(x.dtype == body.args[0] for x in sig.operands) else ""


def _reduces_in_parts(sig: Signature, spans: Sequence[Span]) -> bool:
    """Whether the initial value may enter each window once. Padding and holes repeat it, which changes a sum."""
    if _reduction(sig) == "sum":
        return "zero_init" in sig.attrs or not any(span.meets_padding for span in spans)
    return bool(_reduction(sig))


class _ReduceWindow(FactorExpander):
    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        """Also, where a window is wider than a shard, as in global pooling: leave the result whole and partial."""
        found = super().strategies(sig, mesh, operands, results)
        spans = window_spans(sig.operands[0].shape, sig.attrs)
        for strategy in found.copy() if _reduces_in_parts(sig, spans) else ():
            x, init = strategy.operands
            wide = [d for d, span in enumerate(spans) if x.dims[d] and span.reach > ceil_div(span.extent, x.counts[d])]
            if wide:
                pending = (x.partial + sum([x.dims[d] for d in wide], ()), _reduction(sig))
                result = Layout.of(mesh, tuple([() if d in wide else axes for d, axes in enumerate(x.dims)]))
                found.append(Strategy((x, init.with_partial(*pending)), (result.with_partial(*pending),)))
        return found

    def expand_locally(
        self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local
    ) -> Sequence[Local]:
        return _on_frames(emit, sig, {}, *operands)


def _expand(emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
    spans, layout, count = window_spans(sig.operands[0].shape, sig.attrs), strategy.operands[0], len(sig.results)
    halos = divide_dims(spans, layout, OUTPUTS, ELEMENTS)
    if _reduces_in_parts(sig, spans):
        overhangs = divide_dims(spans, layout, ELEMENTS, OUTPUTS)
        fetched = border_bytes(sig.operands[0], layout, halos) * sig.attrs.get("halo_share", 1)
        if border_bytes(sig.results[0], layout, overhangs) < fetched or layout.dims != strategy.results[0].dims:
            return [_reduce_in_parts(emit, sig, strategy.results[0], overhangs, *operands)]
    xs, inits = list(operands[:count]), operands[count:]
    for dim, halo in halos.items():
        xs = [halo.fetch(emit, x, dim, init) for x, init in zip(xs, inits, strict=True)]
    results = _on_frames(emit, sig, halos, *xs, *inits)
    for dim, halo in halos.items():
        results = [halo.unframe_anchor(emit, x, dim) for x in results]
    return results


def _reduce_in_parts(
    emit: LocalEmitter, sig: Signature, result: Layout, overhangs: Divisions, x: Local, init: Local
) -> Local:
    """Each device reduces its own elements for every window that meets them."""
    body: Body = sig.attrs["body"]
    neutral = emit.constant(identity(body.reduction, x.dtype))
    for dim, overhang in overhangs.items():
        x = overhang.frame_anchor(emit, x, dim, neutral)
    (x,) = _on_frames(emit, sig, overhangs, x, neutral)
    for dim, overhang in reversed(overhangs.items()):
        x = overhang.send_back(emit, x, dim, body) if result.dims[dim] else overhang.place(emit, x, dim, neutral)
    return body.inline(emit, [init, x])[0]


def _on_frames(emit: LocalEmitter, sig: Signature, divisions: Divisions, *operands: Local) -> Sequence[Local]:
    spans = local_spans(window_spans(sig.operands[0].shape, sig.attrs), divisions)
    return emit.ops(
        "reduce_window",
        *operands,
        **{**without_hints(sig.attrs), **span_attrs(spans, "base_dilation", "window_dilation")},
    )


register(
    _ReduceWindow(
        "reduce_window",
        _reduce_window_types,
        reduce_window,
        rule=_rule,
        expand_moves=_expand,
        doc="Any layout. Only the halo travels, or the parts of windows that cross a border where that is much less. "
        "A sum, max or min over windows wider than a shard may stay partial.",
    )
)
