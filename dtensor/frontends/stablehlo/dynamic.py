"""Ops whose result shape is an operand. Once `refine` has folded that operand, each is a static op."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.frontends.stablehlo.statement import LOWERINGS, Statement, lowers
from dtensor.frontends.stablehlo.tensor_ops import gather_attributes
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Block, Value
from dtensor.passes.rewriting.refine import constant_of
from expanders.core.signature import require
from layouts import DTensorError, Shape

Results = Sequence[Value] | Value


def _static(builder: Builder, s: Statement, kind: str, operand_count: int, shape: Shape = (), **attrs: Any) -> Results:
    """Lower as the static op `kind`, on the leading operands. `shape` is that of the last result."""
    require(min(shape, default=0) >= 0, f"{s.name} is given the shape {list(shape)}", "Check the shapes of the inputs.")
    results = [*s.results[:-1], s.results[-1].with_shape(shape)]
    static = dataclasses.replace(s, operands=s.operands[:operand_count], results=results, words=())
    static.attrs = s.attrs | attrs
    return LOWERINGS[kind](builder, static)


@lowers("get_dimension_size")
def _get_dimension_size(builder: Builder, s: Statement) -> Value:
    dim = s.integer("dim", "dimension")
    require(0 <= dim < s.operands[0].rank, f"{s.operands[0].type} has no dimension {dim}")
    size = s.operands[0].shape[dim]
    require(size < 1 << 31, f"the size {size} overflows the 32 bits that the module has for it", "Use a smaller shape.")
    return builder.constant(size, np.int32)


@lowers("set_dimension_size")
def _set_dimension_size(builder: Builder, s: Statement) -> Value:
    return builder.slice_dim(s.operands[0], s.integer("dim", "dimension"), 0, s.sizes(1)[0])


@lowers("dynamic_broadcast_in_dim", "dynamic_iota", "dynamic_reshape", "@stablehlo.dynamic_rng_bit_generator")
def _shaped(builder: Builder, s: Statement) -> Results:
    kind = "rng_bit_generator" if s.kind == "custom_call" else s.kind.removeprefix("dynamic_")
    return _static(builder, s, kind, -1, s.sizes(-1))


@lowers("real_dynamic_slice")
def _real_dynamic_slice(builder: Builder, s: Statement) -> Value:
    x, start, limit, _ = s.operands
    strides = s.sizes(3)
    # JAX writes a dynamic_slice of symbolic size as start : start + size, where only the size is known.
    if constant_of(start) is None and limit.op and limit.op.kind == "add" and limit.op.operands[0] is start:
        require(set(strides) <= {1}, "a slice whose start depends on the data has a stride", "Slice in two steps.")
        sizes = dataclasses.replace(s, operands=limit.op.operands).sizes(1)
        starts = [builder.reshape(builder.slice_dim(start, 0, d, d + 1), ()) for d in range(x.rank)]
        return builder.op("dynamic_slice", x, *starts, sizes=sizes)
    return builder.op("slice", x, start=s.sizes(1), limit=s.sizes(2), strides=strides)


@lowers("dynamic_pad")
def _dynamic_pad(builder: Builder, s: Statement) -> Value:
    return builder.op("pad", *s.operands[:2], low=s.sizes(2), high=s.sizes(3), interior=s.sizes(4))


@lowers("dynamic_conv")
def _dynamic_conv(builder: Builder, s: Statement) -> Results:
    return _static(builder, s, "convolution", 2, pad=s.sizes(2))


@lowers("dynamic_gather")
def _dynamic_gather(builder: Builder, s: Statement) -> Value:
    (x, indices, _), sizes = s.operands, s.sizes(2)
    attrs = gather_attributes(s) | {"slice_sizes": sizes}
    gathered, known = builder.op("gather", x, indices, **attrs), constant_of(indices)
    if known is None or known.size != len(attrs["index_map"]) or attrs["operand_batch_dims"] or not gathered.type.size:
        return gathered
    # One window at a known place is a slice, which stays sharded.
    builder.block.ops.pop()
    given = dict(zip(attrs["index_map"], known.ravel().tolist(), strict=True))
    start = tuple(min(max(given.get(d, 0), 0), x.shape[d] - size) for d, size in enumerate(sizes))
    limit = tuple(at + size for at, size in zip(start, sizes, strict=True))
    return builder.reshape(builder.op("slice", x, start=start, limit=limit, strides=(1,) * x.rank), gathered.shape)


@lowers("@stablehlo.dynamic_top_k")
def _dynamic_top_k(builder: Builder, s: Statement) -> Results:
    return builder.ops("top_k", s.operands[0], k=s.sizes(1)[0])


def called_region(builder: Builder, s: Statement, values: Sequence[Value]) -> tuple[Block]:
    """The function that a custom call names, as a region on the elements of `values`."""
    refiner, (callee,) = s.wait(), s.get("called_computations")
    return (builder.region([x.type.with_shape(()) for x in values], lambda *args: refiner.call(callee, args)),)


@lowers("@stablehlo.dynamic_reduce_window")
def _dynamic_reduce_window(builder: Builder, s: Statement) -> Results:
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding")
    count = len(s.operands) - len(names)
    s.regions = called_region(builder, s, s.operands[:count])
    return _static(builder, s, "reduce_window", count, **{name: s.sizes(count + i) for i, name in enumerate(names)})


@lowers("@shape_assertion")
def _shape_assertion(builder: Builder, s: Statement) -> Results:
    if s.known(0):
        return ()
    message = re.sub(r"\{(\d+)\}", lambda index: str(s.known(int(index[1]) + 1)), str(s.get("error_message")))
    raise DTensorError(message.rstrip("."), "Give shapes that the module was exported for.")
