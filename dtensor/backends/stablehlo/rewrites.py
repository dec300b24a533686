"""Rewrites ops that StableHLO lacks, or has in a narrower form, into those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from dtensor.backends.stablehlo.user_ops import traced_kernel
from expanders.core.body import Body
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter, Template
from expanders.user_ops import USER_KERNELS
from expanders.windows.convolution_kernel import conv_spans
from expanders.windows.geometry import Span
from expanders.windows.select_and_scatter import unrolled
from layouts import Shape
from layouts.shards import identity
from layouts.types import DType, kind_of

Rewrite = Callable[..., Sequence[Local] | Local | None]
REWRITES: dict[str, Rewrite] = {"relayout": lambda emit, sig, x: x}
"""By op kind: `rewrite(emit, sig, *operands)` gives the results, or None if the op can be written as it is."""

_MAX_FFT_RANK = 3


def rewritten(sig: Signature) -> Template | None:
    """The steps that stand for the op. They may need rewriting in turn."""
    emit = LocalEmitter(sig.operands)
    if sig.kind != "constant" and sig.results and not sig.expander.has_effects and not any(t.size for t in sig.results):
        return emit.finish([emit.constant(np.zeros(t.shape, t.dtype)) for t in sig.results])
    if sig.expander.is_elementwise and len({t.rank for t in sig.operands}) > 1:
        shape = sig.results[0].shape
        operands = [x if x.rank else emit.broadcast(x, shape, ()) for x in emit.operands]
        return emit.finish(emit.ops(sig.kind, *operands, **sig.attrs))
    if sig.kind in USER_KERNELS:
        return traced_kernel(sig)
    results = REWRITES[sig.kind](emit, sig, *emit.operands) if sig.kind in REWRITES else None
    return None if results is None else emit.finish([results] if isinstance(results, Local) else results)


def rewrites(*kinds: str) -> Callable[[Rewrite], Rewrite]:
    def add(rewrite: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(kinds, rewrite))
        return rewrite

    return add


@rewrites("abs")
def _abs(emit: LocalEmitter, sig: Signature, x: Local) -> Local | None:
    return x if kind_of(x.dtype) == "u" else None


@rewrites("sign")
def _sign(emit: LocalEmitter, sig: Signature, x: Local) -> Local | None:
    return emit.binary("minimum", x, 1) if kind_of(x.dtype) == "u" else None


@rewrites("square")
def _square(emit: LocalEmitter, sig: Signature, x: Local) -> Local | None:
    return emit.op("multiply", x, x) if kind_of(x.dtype) in "iu" else None


@rewrites("is_finite", "is_inf")
def _complex_test(emit: LocalEmitter, sig: Signature, x: Local) -> Local | None:
    if kind_of(x.dtype) != "c":
        return None
    parts = (emit.op(sig.kind, emit.op(part, x)) for part in ("real", "imag"))
    return emit.op("and" if sig.kind == "is_finite" else "or", *parts)


@rewrites("compare")
def _complex_order(emit: LocalEmitter, sig: Signature, x: Local, y: Local) -> Local | None:
    """Complex numbers are ordered by their real parts and then their imaginary ones, which XLA does not do."""
    direction = sig.attrs["direction"]
    if kind_of(x.dtype) != "c" or direction in ("EQ", "NE"):
        return None
    real, imaginary = ([emit.op(part, x), emit.op(part, y)] for part in ("real", "imag"))
    return emit.select(emit.compare("EQ", *real), emit.compare(direction, *imaginary), emit.compare(direction, *real))


@rewrites("maximum", "minimum")
def _complex_extremum(emit: LocalEmitter, sig: Signature, x: Local, y: Local) -> Local | None:
    if kind_of(x.dtype) != "c":
        return None
    wins = emit.compare("GE" if sig.kind == "maximum" else "LE", x, y)
    return emit.select(emit.op("or", wins, emit.compare("NE", x, x)), x, y)


@rewrites("reduce")
def _reduce_one_element(emit: LocalEmitter, sig: Signature, *operands: Local) -> Sequence[Local] | None:
    """XLA leaves the initial values out when each result comes from one element."""
    if any(operands[0].shape[d] != 1 for d in sig.attrs["dims"]):
        return None
    count = len(sig.results)
    body: Body = sig.attrs["body"]
    return body.inline(emit, [*operands[count:], *(emit.reshape(x, sig.results[0].shape) for x in operands[:count])])


@rewrites("pad")
def _cropped_last(emit: LocalEmitter, sig: Signature, x: Local, fill: Local) -> Local | None:
    """XLA folds a pad that has holes and also crops into a later window, which then sees what was cropped."""
    low, high, interior = (sig.attrs[name] for name in ("low", "high", "interior"))
    if not any(interior) or min(low + high) >= 0:
        return None
    before, after, start = (tuple(max(n, 0) for n in side) for side in (low, high, [-n for n in low]))
    padded = emit.op("pad", x, fill, low=before, high=after, interior=interior)
    limit = tuple(first + size for first, size in zip(start, sig.results[0].shape, strict=True))
    return emit.op("slice", padded, start=start, limit=limit, strides=(1,) * x.rank)


@rewrites("reduce_window")
def _window_of_one(emit: LocalEmitter, sig: Signature, *operands: Local) -> Sequence[Local] | None:
    """XLA aborts on a window of one element whose padding is negative."""
    attrs, count = sig.attrs, len(sig.results)
    if math.prod(attrs["window"]) > 1 or min(map(min, attrs["padding"]), default=0) >= 0:
        return None
    ones = (1,) * operands[0].rank
    (low, high), holes = zip(*attrs["padding"], strict=True), tuple(n - 1 for n in attrs.get("base_dilation", ones))
    pairs = zip(operands[:count], operands[count:], strict=True)
    padded = [emit.op("pad", x, init, low=low, high=high, interior=holes) for x, init in pairs]
    start = (0,) * len(ones)
    picked = [emit.op("slice", x, start=start, limit=x.shape, strides=attrs["strides"]) for x in padded]
    body: Body = attrs["body"]
    return body.inline(emit, [*operands[count:], *picked])


@rewrites("select_and_scatter")
def _ties_beside_padding(emit: LocalEmitter, sig: Signature, *operands: Local) -> Local | None:
    """In a window that meets padding, XLA does not select the first of equal elements."""
    is_padded = any(map(any, sig.attrs["padding"])) and operands[1].type.size
    return unrolled(emit, sig, *operands) if is_padded else None


@rewrites("mulhi")
def _multiply_high(emit: LocalEmitter, sig: Signature, x: Local, y: Local) -> Local:
    """chlo.mulhi does not survive Shardy's round trip through HLO."""
    bits, is_signed = ml_dtypes.iinfo(x.dtype).bits, kind_of(x.dtype) == "i"
    if bits < 64:
        product = emit.op("multiply", *(emit.convert(v, np.int64 if is_signed else np.uint64) for v in (x, y)))
        return emit.convert(emit.binary("shift_right_arithmetic", product, bits), x.dtype)

    def halves(v: Local) -> tuple[Local, Local]:
        return emit.binary("shift_right_logical", v, 32), emit.binary("and", v, 0xFFFFFFFF)

    (a, b), (c, d) = halves(x), halves(y)
    carry, middle = halves(emit.op("add", emit.op("multiply", a, d), halves(emit.op("multiply", b, d))[0]))
    carry = emit.op("add", carry, halves(emit.op("add", middle, emit.op("multiply", b, c)))[0])
    high = emit.op("add", emit.op("multiply", a, c), carry)
    for sign, other in ((x, y), (y, x)) if is_signed else ():
        high = emit.op("subtract", high, emit.select(emit.compare("LT", sign, 0), other, 0))
    return high


@rewrites("iota")
def _iota(emit: LocalEmitter, sig: Signature) -> Local | None:
    shape, dim, dtype = (sig.attrs[name] for name in ("shape", "dim", "dtype"))
    return emit.convert(emit.iota(shape, dim, np.int32), dtype) if kind_of(dtype) == "b" else None


@rewrites("dynamic_slice", "dynamic_update_slice")
def _starts_of_one_type(emit: LocalEmitter, sig: Signature, *operands: Local) -> Local | None:
    count = len(operands) - operands[0].rank
    if len({x.dtype for x in operands[count:]}) <= 1:
        return None
    return emit.op(sig.kind, *operands[:count], *(emit.convert(x, np.int64) for x in operands[count:]), **sig.attrs)


@rewrites("dot_general", "convolution")
def _product(emit: LocalEmitter, sig: Signature, x: Local, y: Local) -> Local | None:
    """Both operands need one type, of the result's kind; and the CPU backend has no product of bools."""
    dtype: DType = sig.attrs["dtype"]
    if kind_of(dtype) == "b":
        counts = (emit.convert(emit.convert(value, bool), np.int32) for value in (x, y))
        return emit.compare("NE", emit.op(sig.kind, *counts, **{**sig.attrs, "dtype": np.dtype(np.int32)}), 0)
    if x.dtype == y.dtype and kind_of(x.dtype) == kind_of(dtype):
        return _unlike_a_batch(emit, sig, x, y) if sig.kind == "convolution" else None
    if kind_of(x.dtype) == kind_of(y.dtype) == kind_of(dtype) == "f":
        dtype = max(dtype, x.dtype, y.dtype, np.dtype(np.float32), key=lambda t: t.itemsize)
    return emit.op(sig.kind, emit.convert(x, dtype), emit.convert(y, dtype), **sig.attrs)


def _unlike_a_batch(emit: LocalEmitter, sig: Signature, x: Local, w: Local) -> Local | None:
    """XLA takes an unpadded window of k with dilation k and stride k - 1 for a batch, and aborts if it is none."""
    for i, span in enumerate(conv_spans(x.shape, w.shape, sig.attrs)):
        if span == Span(span.size, span.window, span.window - 1, base_dilation=span.window):
            padding = tuple((0, -span.window) if j == i else pair for j, pair in enumerate(sig.attrs["padding"]))
            x = emit.pad_dim(x, sig.attrs["x_dims"][2 + i], 0, 1)
            return emit.op("convolution", x, w, **{**sig.attrs, "padding": padding})
    return None


@rewrites("cumulative")
def _cumulative(emit: LocalEmitter, sig: Signature, x: Local) -> Local:
    """A full-width window, which XLA knows as a scan; a body with no known identity takes log(n) doublings."""
    dim, reverse = sig.attrs["dim"], sig.attrs["reverse"]
    body: Body = sig.attrs["body"]
    size, ones = x.shape[dim], (1,) * x.rank
    if body.reduction:
        reach = (0, size - 1) if reverse else (size - 1, 0)
        return emit.op(
            "reduce_window",
            x,
            emit.constant(identity(body.reduction, x.dtype)),
            window=tuple(size if d == dim else 1 for d in range(x.rank)),
            strides=ones,
            padding=tuple(reach if d == dim else (0, 0) for d in range(x.rank)),
            base_dilation=ones,
            window_dilation=ones,
            body=body,
        )
    for step in (1 << i for i in range((size - 1).bit_length())):
        (both,) = body.inline(emit, [emit.slice_dim(x, dim, 0, size - step), emit.slice_dim(x, dim, step, size)])
        parts = (
            [both, emit.slice_dim(x, dim, size - step, size)] if reverse else [emit.slice_dim(x, dim, 0, step), both]
        )
        x = emit.concatenate(parts, dim)
    return x


@rewrites("fft")
def _fft(emit: LocalEmitter, sig: Signature, x: Local) -> Local | None:
    """StableHLO transforms the last three dimensions at most, and scales only the inverse."""
    mode, dims, lengths, norm = (sig.attrs[name] for name in ("mode", "dims", "lengths", "norm"))
    if not x.type.size:
        return emit.full(sig.results[0].shape, 0, sig.results[0].dtype)
    if norm == "backward" and len(dims) <= _MAX_FFT_RANK and dims == tuple(range(x.rank - len(dims), x.rank)):
        return None
    is_inverse = mode.startswith("i")
    passes = [slice(max(end - _MAX_FFT_RANK, 0), end) for end in range(len(dims), 0, -_MAX_FFT_RANK)]
    # The real transform is that of the last dimension: it runs first on the way in, and last on the way back.
    for part in passes[::-1] if is_inverse else passes:
        x = _trailing_fft(emit, x, mode if part is passes[0] else mode.replace("r", ""), dims[part], lengths[part])
    power = {"backward": 0, "ortho": 0.5, "forward": 1}[norm]
    return emit.binary("multiply", x, math.prod(lengths) ** (power if is_inverse else -power)) if power else x


def _trailing_fft(emit: LocalEmitter, x: Local, mode: str, dims: Shape, lengths: Shape) -> Local:
    perm = [*(d for d in range(x.rank) if d not in dims), *dims]
    last = tuple(range(x.rank - len(dims), x.rank))
    x = emit.op("fft", emit.transpose(x, perm), mode=mode, dims=last, lengths=lengths, norm="backward")
    return emit.transpose(x, map(perm.index, range(x.rank)))


@rewrites("householder_factor", "householder_product", "cholesky", "triangular_solve")
def _in_single_precision(emit: LocalEmitter, sig: Signature, *operands: Local) -> Sequence[Local] | None:
    if operands[0].dtype.itemsize >= 4:
        return None
    results = emit.ops(sig.kind, *(emit.convert(x, np.float32) for x in operands), **sig.attrs)
    return [emit.convert(x, operands[0].dtype) for x in results]


@rewrites("qr")
def _qr(emit: LocalEmitter, sig: Signature, x: Local) -> Sequence[Local]:
    rows, inner = x.rank - 2, min(x.shape[-2:])
    packed, scales = emit.ops("householder_factor", x)
    q = emit.op("householder_product", emit.slice_dim(packed, rows + 1, 0, inner), scales)
    top = emit.slice_dim(packed, rows, 0, inner)
    upper = (emit.iota(top.shape, d, np.int32) for d in (rows, rows + 1))
    return [q, emit.select(emit.compare("LE", *upper), top, 0)]
