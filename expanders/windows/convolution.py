"""How a convolution shards.

A spatial dimension *slides* (the input and the result are sharded, and the kernel is whole) or is *contracted* (the
input and the kernel are sharded, and the small result is partial), as in a weight gradient. Either way there are two
algorithms: fetch the input's halo, or leave the input alone and move the border of the other sharded tensor. Taking
the one that sends less makes a layer and its two gradients move only the narrower of its input and output, once each
way, because the weight gradient then fetches a halo that is already there.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from expanders.core.body import Body
from expanders.core.expander import ManyOptions, Price, Strategy
from expanders.core.factors import FactorExpander, Factors, Rule
from expanders.core.options import join
from expanders.core.registry import register
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter
from expanders.windows.convolution_kernel import conv_flops, conv_spans, conv_type, convolution
from expanders.windows.geometry import Span, span_attrs
from expanders.windows.halos import ELEMENTS, OUTPUTS, TAPS, Division, Divisions, border_bytes, divide, without_hints
from layouts import Axes, Layout, Mesh, Shape, group_size
from layouts.shards import ceil_div
from layouts.types import kind_of

_BATCH, _OUT, _IN, _SPATIAL = range(4)
_DIMS = ("x_dims", "w_dims", "out_dims")  # indexed by ELEMENTS, TAPS and OUTPUTS
_SPARE_FLOPS = 1.02  # the other algorithm may compute this much more than the one that fetches the input's halo


def _spans(sig: Signature) -> list[Span]:
    spans: list[Span] | None = sig.memo.get(Span)
    if spans is None:
        spans = sig.memo[Span] = conv_spans(sig.operands[0].shape, sig.operands[1].shape, sig.attrs)
    return spans


def _is_ambiguous(span: Span) -> bool:
    """Whether the kernel and the result are so alike in size that either may be the sharded one."""
    small, large = sorted([span.window, span.outputs])
    return small > 1 and large <= 2 * small + 1


def _rule(sig: Signature, flipped: bool = False) -> Rule:
    attrs, spans = sig.attrs, _spans(sig)
    x: list[int | None] = [_BATCH, _IN]
    w: list[int | None] = [_OUT, _IN]
    out: list[int | None] = [_BATCH, _OUT]
    if attrs["feature_groups"] > 1:
        x[1], w[1] = _OUT, None
    if attrs["batch_groups"] > 1:
        x[0], out[0] = _OUT, None
    is_empty = not all(tensor.size for tensor in sig.operands + sig.results)
    for factor, span in enumerate(spans, _SPATIAL):
        contracted = (span.window > span.outputs) != (flipped and _is_ambiguous(span))
        x.append(None if is_empty else factor)
        w.append(x[-1] if contracted else None)
        out.append(None if contracted else x[-1])
    x_factors, w_factors, out_factors = map(_in_tensor_order, (x, w, out), (attrs[dims] for dims in _DIMS))
    dtype = sig.results[0].dtype
    reduction = "max" if kind_of(dtype) == "b" else "sum"
    linear = tuple((reduction, (i,)) for i, tensor in enumerate(sig.operands) if tensor.dtype == dtype)
    moves = frozenset(factor for factor, span in enumerate(spans, _SPATIAL) if not span.is_pointwise)
    return Rule((x_factors, w_factors), (out_factors,), reduction, linear=linear, moves=moves)


def _in_tensor_order(factors: Sequence[int | None], dims: Shape) -> Factors:
    return tuple([factors[dims.index(d)] for d in range(len(dims))])


class _Flipped(FactorExpander):
    """Reads each ambiguous dimension the other way."""

    def rule_of(self, sig: Signature) -> Rule:
        return _rule(sig, flipped=True)


@dataclasses.dataclass(eq=False, kw_only=True)
class _Convolution(FactorExpander):
    flipped: FactorExpander

    def _readings(self, sig: Signature) -> list[Any]:
        return [super(), self.flipped] if any(map(_is_ambiguous, _spans(sig))) else [super()]

    def compute_layout_forward(self, sig: Signature, mesh: Mesh, operands: ManyOptions) -> ManyOptions:
        found = [reading.compute_layout_forward(sig, mesh, operands) for reading in self._readings(sig)]
        return tuple(map(join, found[0], found[-1]))

    def compute_layout_backward(
        self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions
    ) -> ManyOptions:
        found = [reading.compute_layout_backward(sig, mesh, operands, results) for reading in self._readings(sig)]
        return tuple(map(join, found[0], found[-1]))

    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        offered = [s for reading in self._readings(sig) for s in reading.strategies(sig, mesh, operands, results)]
        found = [fitted for strategy in offered if (fitted := _fit_groups(sig, strategy))]
        return list(dict.fromkeys(found + [_with_whole_input(sig, strategy) for strategy in found]))

    def offers(
        self, sig: Signature, mesh: Mesh, options: ManyOptions, must_divide: bool, firm: int
    ) -> tuple[Sequence[Strategy], Sequence[Price]]:
        strategies = self.strategies(sig, mesh, options[:2], options[2:])
        if must_divide:  # a halo is dear to price, so drop the undivided strategies first
            most = max([_parts(sig, strategy) for strategy in strategies])
            strategies = [strategy for strategy in strategies if _parts(sig, strategy) == most]
        return strategies, [self.price(sig, strategy) for strategy in strategies] if len(strategies) > 1 else ()

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        flops, halos = conv_flops(sig) / _parts(sig, strategy), _divisions(sig, strategy, moves_input=True)
        if not any(strategy.operands[0].dims[sig.attrs["x_dims"][2 + i]] for i in halos):
            return Price(flops)
        share = sig.attrs.get("halo_share", 1)
        if share < 1 and _cheaper_divisions(sig, strategy, halos):
            share = 1
        return Price(flops, tuple([(axes, share * nbytes) for axes, nbytes in self.template(sig, strategy).traffic]))

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        divisions = _divisions(sig, strategy, moves_input=True)
        others = _cheaper_divisions(sig, strategy, divisions)
        anchors, followers = _by_role(sig, strategy, others or divisions, moves_input=not others)
        layouts, framed = strategy.operands, list(operands)
        for role, x in enumerate(operands):
            for dim, division in followers[role].items():
                x = division.fetch(emit, x, dim, emit.constant(0, x.dtype), is_whole=not layouts[role].dims[dim])
            for dim, division in anchors[role].items():
                x = division.frame_anchor(emit, x, dim, emit.constant(0, x.dtype))
            framed[role] = x
        attrs = _local_attrs(sig, strategy, others or divisions)
        y = emit.op("convolution", *self.mask_reduced(emit, sig, strategy, framed), **attrs)
        for dim, division in reversed(followers[OUTPUTS].items()):
            y = division.send_back(emit, y, dim, Body.of("or" if kind_of(y.dtype) == "b" else "add", y.dtype))
        for dim, division in anchors[OUTPUTS].items():
            y = division.unframe_anchor(emit, y, dim)
        return [y]


def _grouped_dim(sig: Signature) -> tuple[int, int]:
    """The input's dimension that holds the groups, and their number."""
    attrs = sig.attrs
    return attrs["x_dims"][attrs["batch_groups"] == 1], attrs["feature_groups"] * attrs["batch_groups"]


def _fit_groups(sig: Signature, strategy: Strategy) -> Strategy | None:
    """A device holds whole groups, or some of the output features of one group."""
    (dim, groups), (x, w) = _grouped_dim(sig), strategy.operands
    n, outs = x.counts[dim], sig.operands[1].shape[sig.attrs["w_dims"][0]]
    sizes = (sig.operands[0].shape[dim], outs)
    if groups == 1 or all(ceil_div(size, n) == ceil_div(groups, n) * (size // groups) for size in sizes):
        return strategy
    major = None if outs % n else _major_axes(x.dims[dim], groups)
    return Strategy((x.with_dim(dim, major), w), strategy.results) if major else None


def _major_axes(axes: Axes, size: int) -> Axes | None:
    """The leading axes and sub-axis of `axes` that have `size` devices, if there are such."""
    for i, axis in enumerate(axes):
        left, rest = divmod(size, group_size(axes[:i]))
        if not rest and axis.size % left == 0:
            return (*axes[:i], axis.split(left)[0])
    return None


def _with_whole_input(sig: Signature, strategy: Strategy) -> Strategy:
    """An input that is whole anyway is cut with its halos, and sends nothing."""
    (x, w), attrs = strategy.operands, sig.attrs
    for i, division in _divisions(sig, strategy, moves_input=True).items():
        if division.foreign and not w.dims[attrs["w_dims"][2 + i]]:
            x = x.with_dim(attrs["x_dims"][2 + i], ())
    return strategy if x.partial else Strategy((x, w), strategy.results)


def _partner(sig: Signature, strategy: Strategy, i: int) -> tuple[int, Axes]:
    """Which of the kernel and the result is sharded along spatial dimension `i`, and over what."""
    if axes := strategy.operands[1].dims[sig.attrs["w_dims"][2 + i]]:
        return TAPS, axes
    return OUTPUTS, strategy.results[0].dims[sig.attrs["out_dims"][2 + i]]


def _divisions(sig: Signature, strategy: Strategy, moves_input: bool) -> dict[int, Division]:
    """By spatial dimension, for those that are sharded and not pointwise."""
    found = {}
    for i, span in enumerate(_spans(sig)):
        role, axes = _partner(sig, strategy, i)
        if axes and not span.is_pointwise:
            anchor, follower = (role, ELEMENTS) if moves_input else (ELEMENTS, role)
            found[i] = divide(span, axes, anchor, follower, sig.attrs["reverse"][i])
    return found


def _by_role(
    sig: Signature, strategy: Strategy, divisions: dict[int, Division], moves_input: bool
) -> tuple[list[Divisions], list[Divisions]]:
    """For each of the three tensors, the dimensions where it is the anchor, and those where it follows."""
    inputs: list[Divisions] = [{}, {}, {}]
    partners: list[Divisions] = [{}, {}, {}]
    for i, division in divisions.items():
        for side, role in ((inputs, ELEMENTS), (partners, _partner(sig, strategy, i)[0])):
            side[role] = dict(sorted({**side[role], sig.attrs[_DIMS[role]][2 + i]: division}.items()))
    return (partners, inputs) if moves_input else (inputs, partners)


def _parts(sig: Signature, strategy: Strategy) -> int:
    """How many devices share the work."""
    w, out = sig.operands[1], sig.results[0]
    parts = [*map(min, strategy.results[0].counts, out.shape)]
    parts += [min(strategy.operands[1].counts[d], w.shape[d]) for d in sig.attrs["w_dims"][1:]]
    return math.prod(parts) or 1


def _cheaper_divisions(sig: Signature, strategy: Strategy, halos: dict[int, Division]) -> dict[int, Division]:
    """The divisions that leave the input in place, if they send less than `halos` at no more FLOPs."""
    if not all(strategy.operands[0].dims[sig.attrs["x_dims"][2 + i]] for i in halos):
        return {}
    others = _divisions(sig, strategy, moves_input=False)
    layouts: tuple[Layout, ...] = strategy.operands + strategy.results
    sent = [
        sum(map(border_bytes, sig.operands + sig.results, layouts, _by_role(sig, strategy, found, found is halos)[1]))
        for found in (halos, others)
    ]
    if sent[1] >= sent[0] * sig.attrs.get("halo_share", 1):
        return {}
    work = [math.prod(division.local.products() for division in found.values()) for found in (halos, others)]
    return others if work[1] <= _SPARE_FLOPS * work[0] else {}


def _local_attrs(sig: Signature, strategy: Strategy, divisions: dict[int, Division]) -> dict[str, Any]:
    spans = [divisions[i].local if i in divisions else span for i, span in enumerate(_spans(sig))]
    shards = strategy.operands[0].counts[_grouped_dim(sig)[0]]
    return {
        **without_hints(sig.attrs),
        **{name: ceil_div(sig.attrs[name], shards) for name in ("feature_groups", "batch_groups")},
        **span_attrs(spans, "x_dilation", "w_dilation"),
    }


register(
    _Convolution(
        "convolution",
        conv_type,
        convolution,
        rule=_rule,
        flipped=_Flipped("convolution", conv_type, rule=_rule),
        flops=conv_flops,
        doc="Batch, features and groups send nothing; a sharded input feature leaves a partial sum. Along a spatial "
        "dimension only a border travels, of the input or of the result, whichever is smaller. A weight gradient keeps "
        "both operands sharded and leaves a partial sum.",
    )
)
