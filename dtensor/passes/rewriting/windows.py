"""The rewrites of window ops that need to know every use of a value. It edits a block that the caller just made."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from dtensor.ir.ops import Block, Op, Value
from dtensor.passes.rewriting import ranges
from expanders.core.signature import signature
from expanders.windows.convolution_kernel import conv_spans
from expanders.windows.geometry import Span
from expanders.windows.pooling import window_spans

_SMALL_PART = 4  # a crop this much smaller stays: spreading it over every device would widen the halos
_CROPPABLE = ("convolution", "reduce_window")
KINDS = frozenset({*_CROPPABLE, "select_and_scatter", "padded_select_and_scatter"})


def align_windows(body: Block) -> None:
    blocks = [body, *(region for op in body.walk() for region in op.regions)]
    uses = Counter(x for block in blocks for user in (block.results, *(op.operands for op in block.ops)) for x in user)
    for block in blocks:
        own = set(block.ops)
        block.ops = [op for op in block.ops if not (op.kind in ranges.KINDS and _fold_crop(op, own, uses))]
        _share_halos([op for op in block.ops if op.kind in KINDS])


def _spans(op: Op) -> dict[int, Span]:
    """By the dimension of operand 0."""
    if op.kind == "convolution":
        x, w = op.operands
        return dict(zip(op.attrs["x_dims"][2:], conv_spans(x.shape, w.shape, op.attrs), strict=True))
    return dict(enumerate(window_spans(op.operands[0].shape, op.attrs)))


def _set_attrs(op: Op, **attrs: object) -> None:
    op.sig = signature(op.sig.expander, tuple([x.type for x in op.operands]), {**op.attrs, **attrs})


def _fold_crop(crop: Op, own: set[Op], uses: Counter[Value]) -> bool:
    """Let a window op, and the bias added to it, make only the outputs that are kept, as in a causal convolution."""
    x, result = crop.operands[0], crop.results[0]
    kept = ranges.ranges_of_op(crop.sig, crop.operands)
    if not kept or kept.sources() != [x] or any(len(pieces) > 1 for pieces in kept.dims.values()):
        return False
    if _SMALL_PART * result.type.size < x.type.size:
        return False
    makers = _makers(x, set(kept.dims))
    if not makers or not all(op in own and op.cluster == crop.cluster and uses[op.results[0]] == 1 for op in makers):
        return False
    for op in makers:
        if op.kind in _CROPPABLE:
            starts = [kept.along(dim, x)[0][1] for dim in _sliding_dims(op)]
            dropped = [x.shape[dim] - result.shape[dim] for dim in _sliding_dims(op)]
            sides = zip(_spans(op).values(), starts, dropped, strict=True)
            _set_attrs(op, padding=tuple((s.low - a * s.stride, s.high - (cut - a) * s.stride) for s, a, cut in sides))
        else:
            _set_attrs(op, **({} if op.sig.expander.is_elementwise else {"shape": result.shape}))
        op.results[0].type = op.sig.results[0]
    makers[-1].results, result.op = crop.results, makers[-1]
    return True


def _sliding_dims(op: Op) -> Sequence[int]:
    dims: Sequence[int] = op.attrs["out_dims"][2:] if op.kind == "convolution" else range(op.results[0].rank)
    return dims


def _makers(x: Value, dims: set[int]) -> list[Op]:
    """The ops that make `x`, in order, if a window op is among them and each can make less along `dims`."""
    last = x.op
    if not last:
        return []
    sources = [y.op for y in dict.fromkeys(last.operands) if y.rank] if last.sig.expander.is_elementwise else [last]
    windows = [op for op in sources if op and op.kind in _CROPPABLE and len(op.results) == 1]
    biases = [op for op in sources if op and op.kind == "broadcast_in_dim"]
    if not windows or len(windows + biases) < len(sources):
        return []
    varying = {d for op in biases for d, size in zip(op.attrs["dims"], op.operands[0].shape, strict=True) if size > 1}
    fits = dims.isdisjoint(varying) and all(dims.issubset(_sliding_dims(op)) for op in windows)
    return list(dict.fromkeys([*windows, *biases, last])) if fits else []


def _share_halos(ops: list[Op]) -> None:
    """Ops that fetch the same halo pay for it once, so each weighs only its `halo_share` against its other way.

    The share is in proportion to what that other way sends: the border of its result, or of its kernel.
    """
    inputs = {op.operands[0] for op in ops if op.kind == "convolution"}
    groups: dict[object, dict[Op, tuple[float, bool]]] = defaultdict(dict)
    for op in ops:
        spans = _spans(op)
        is_gradient = op.kind == "convolution" and any(span.window > span.outputs for span in spans.values())
        other = op.operands[1] if is_gradient else op.results[0]
        weight = other.type.nbytes if op.kind in _CROPPABLE else math.inf
        if footprint := frozenset((dim, found) for dim, span in spans.items() if (found := _footprint(span))):
            # A weight gradient finds its kernel's halo already there if the input's gradient is taken too.
            groups[op.operands[0], op.cluster, footprint][op] = (weight, not (is_gradient and other in inputs))
    for group in groups.values():
        total = sum([weight for weight, pays in group.values() if pays])
        for op, (weight, _) in group.items():
            if weight < total:
                _set_attrs(op, halo_share=weight / total)


def _footprint(span: Span) -> object:
    """The same for a window and for its weight gradient, which swaps taps and outputs; None if there is no halo."""
    steps = frozenset(
        pair for pair in ((span.window, span.window_dilation), (span.outputs, span.stride)) if pair[0] > 1
    )
    is_plain = not span.low and span.base_dilation == 1 and min(span.window, span.outputs) == 1
    return None if is_plain and steps <= {(span.size, 1)} else (span.low, span.base_dilation, steps)
