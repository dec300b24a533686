"""Raises scans from windows, and folds padding into the window ops, where it keeps blocks aligned."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from dtensor.passes.rewriting.idioms import idiom, is_identity, splat
from expanders.core.body import Body
from expanders.core.signature import Signature
from expanders.kernels.reducing import identity_of
from expanders.scans import UFUNCS
from expanders.windows.convolution_kernel import conv_spans
from expanders.windows.geometry import Span, span_attrs
from expanders.windows.pooling import window_spans
from layouts import Array


@idiom("reduce_window")
def raise_scan(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """A window as wide as its dimension that ends, or starts, at each element in turn."""
    body: Body = sig.attrs["body"]
    sliding = [(d, s) for d, s in enumerate(window_spans(operands[0].shape, sig.attrs)) if not s.is_pointwise]
    if len(sliding) != 1 or len(operands) != 2 or sig.operands[0] is not sig.results[0]:
        return None
    (x, init), ((dim, span),) = operands, sliding
    forward, backward = (Span(span.size, span.window, 1, *p) for p in ((span.window - 1, 0), (0, span.window - 1)))
    if span.window < span.size or span not in (forward, backward) or not _may_repeat(body, splat(init)):
        return None
    scan = builder.op("cumulative", x, dim=dim, body=body, reverse=span == backward)
    return [scan] if is_identity(body, init) else body.inline(builder, [init, scan])


def _may_repeat(body: Body, init: Array | None) -> bool:
    """Whether it makes no difference how many times the padding brings the initial value into a window."""
    if body.simple in ("maximum", "minimum", "and", "or"):
        return True
    if init is None or (body.simple and body.simple not in UFUNCS):
        return False
    with np.errstate(all="ignore"):
        return bool(body.run(init, init)[0] == init)


def _padding_of(x: Value) -> Op | None:
    """The pad that makes `x` from a tensor that is not empty, if it removes nothing."""
    op = x.op
    grows = (
        op and op.kind == "pad" and op.operands[0].type.size and min(op.attrs["low"] + op.attrs["high"], default=0) >= 0
    )
    return op if grows else None


def _pads_only(pad: Op, dims: Sequence[int]) -> bool:
    return not any(n for side in ("low", "high", "interior") for d, n in enumerate(pad.attrs[side]) if d not in dims)


def _absorbed(spans: Sequence[Span], dims: Sequence[int], pad: Op) -> list[Span] | None:
    """The spans, along `dims`, that read the operand of `pad` as `spans` read its result."""
    widths = list(zip(pad.attrs["low"], pad.attrs["high"], pad.attrs["interior"], strict=True))
    if not _pads_only(pad, dims):
        return None
    return [
        span._replace(
            low=span.low + low * span.base_dilation,
            high=span.high + high * span.base_dilation,
            base_dilation=span.base_dilation * (holes + 1),
        )
        for span, (low, high, holes) in zip(spans, [widths[d] for d in dims], strict=True)
    ]


@idiom("reduce_window")
def fold_pad_into_window(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The gradient of an average pooling pads with the window's own initial value."""
    pad = _padding_of(operands[0])
    if not pad or len(operands) != 2 or pad.operands[1] is not operands[1]:
        return None
    spans = _absorbed(window_spans(operands[0].shape, sig.attrs), range(operands[0].rank), pad)
    if not spans:
        return None
    attrs = span_attrs(spans, "base_dilation", "window_dilation")
    return builder.ops("reduce_window", *pad.operands, **{**sig.attrs, **attrs})


@idiom("reduce_window")
def note_zero_init(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """Padding then adds nothing to a sum, so the parts of a window can be summed on different devices."""
    if "zero_init" in sig.attrs or sig.attrs["body"].reduction != "sum" or splat(operands[1]) != 0:
        return None
    is_padded = any(span.meets_padding for span in window_spans(operands[0].shape, sig.attrs))
    return builder.ops("reduce_window", *operands, **sig.attrs, zero_init=True) if is_padded else None


@idiom("reduce", "reduce_window")
def start_from_the_identity(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """XLA counts an initial value any number of times, and skips the padding that holds it. So it is kept apart."""
    body: Body = sig.attrs["body"]
    if body.simple not in ("add", "multiply", "xor") or is_identity(body, operands[1]):
        return None
    (x, init), attrs, neutral = operands, sig.attrs, identity_of(body)
    if x.dtype != init.dtype or neutral is None or not sig.results[0].size:
        return None
    if sig.kind == "reduce_window" and x.rank:
        widths = [(span.low, span.high, span.base_dilation - 1) for span in window_spans(x.shape, attrs)]
        low, high, interior = zip(*widths, strict=True)
        x = builder.op("pad", x, init, low=low, high=high, interior=interior)
        attrs = {**attrs, "padding": ((0, 0),) * x.rank, "base_dilation": (1,) * x.rank}
    return body.inline(builder, [init, builder.op(sig.kind, x, builder.constant(neutral), **attrs)])


@idiom("convolution")
def fold_pad_into_kernel(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The weight gradient of a cropped convolution has a kernel that is padded with zeros."""
    (x, w), dims, pad = operands, sig.attrs["w_dims"][2:], _padding_of(operands[1])
    if not pad or splat(pad.operands[1]) != 0 or any(pad.attrs["interior"]) or not _pads_only(pad, dims):
        return None
    padding = []
    for dim, span, flipped in zip(dims, conv_spans(x.shape, w.shape, sig.attrs), sig.attrs["reverse"], strict=True):
        before, after = (
            pad.attrs[side][dim] * span.window_dilation for side in ("low", "high")[:: -1 if flipped else 1]
        )
        padding.append((span.low - before, span.high - after))
    return builder.ops("convolution", x, pad.operands[0], **{**sig.attrs, "padding": tuple(padding)})


@idiom("convolution")
def fold_pad_into_convolution(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    (x, w), pad = operands, _padding_of(operands[0])
    if not pad or splat(pad.operands[1]) != 0:
        return None
    spans = _absorbed(conv_spans(x.shape, w.shape, sig.attrs), sig.attrs["x_dims"][2:], pad)
    if not spans:
        return None
    attrs = span_attrs(spans, "x_dilation", "w_dilation")
    return builder.ops("convolution", pad.operands[0], w, **{**sig.attrs, **attrs})


@idiom("reduce")
def skip_neutral_padding(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The gradient of a bias that is added before a crop sums over zero padding."""
    pad = _padding_of(operands[0])
    if not pad or len(operands) != 2 or not _pads_only(pad, sig.attrs["dims"]):
        return None
    if not is_identity(sig.attrs["body"], pad.operands[1]):
        return None
    return builder.ops("reduce", pad.operands[0], operands[1], **sig.attrs)


@idiom("slice")
def fold_pad_into_scatter(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The gradient of a max pooling with padding is a select_and_scatter between a pad and the slice that undoes it."""
    op = operands[0].op
    pad = _padding_of(op.operands[0]) if op and op.kind == "select_and_scatter" else None
    if not op or not pad or any(pad.attrs["interior"]) or any(map(any, op.attrs["padding"])):
        return None
    x, fill = pad.operands
    if (sig.attrs["start"], sig.results[0].shape) != (pad.attrs["low"], x.shape) or max(sig.attrs["strides"]) > 1:
        return None
    padding = tuple(zip(pad.attrs["low"], pad.attrs["high"], strict=True))
    return builder.ops("padded_select_and_scatter", x, *op.operands[1:], fill, **{**op.attrs, "padding": padding})
