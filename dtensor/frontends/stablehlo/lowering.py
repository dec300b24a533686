"""Lowers a statement onto the op set: the dispatch, control flow and shardings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dtensor.frontends.stablehlo import compound_ops, custom_calls, manual, sampling, tensor_ops, tilings  # noqa: F401  (they fill LOWERINGS)
from dtensor.frontends.stablehlo.shardings import Meshes
from dtensor.frontends.stablehlo.statement import LOWERINGS, NotYet, Statement, append, keep, lowers
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Block, Value
from dtensor.ir.verifier import all_compatible
from dtensor.passes.rewriting.refine import Deferred, Refiner
from expanders.core.emitter import types_of
from expanders.core.registry import EXPANDERS
from expanders.core.signature import require
from layouts import ANY, DTensorError, Layout, TensorType
from layouts.layout import Entry
from layouts.types import kind_of

MALFORMED = (TypeError, ValueError, IndexError, KeyError, AttributeError, OverflowError)
"""What a lowering raises on attributes of the wrong form."""

_DIALECTS = ("stablehlo", "chlo", "mhlo", "sdy", "func", "call")
_WITH_REGIONS = ("while", "case", "if", "call", "composite")
_NO_INLINE = ("no_inline", "noinline", "tf._noinline")


def lower(builder: Builder, s: Statement) -> Sequence[Value]:
    """Append the ops for `s`, or `s` itself if it has to wait for `refine`."""
    try:
        for tensor in (*types_of(s.operands), *s.results):
            if not tensor.is_static and s.kind not in _WITH_REGIONS:
                s.wait()
        made = _dispatch(builder, s)
    except NotYet:
        return _defer(builder, s)
    except MALFORMED as error:
        raise DTensorError(f"{s.name} is malformed ({error})", "Check its operands and attributes.") from error
    values = [made] if isinstance(made, Value) else made
    if (given := types_of(values)) != s.results:
        require_types(given, s.results, f"{s.name} gives")
    return constrain(builder, s.meshes, values, s.attrs)


def _defer(builder: Builder, s: Statement) -> Sequence[Value]:
    def resolve(refiner: Refiner, operands: Sequence[Value], regions: tuple[Block, ...]) -> Sequence[Value]:
        return lower(refiner.builder, dataclasses.replace(s, operands=operands, regions=regions, refiner=refiner))

    kind = f"@{custom_calls.target(s)}" if s.kind == "custom_call" else s.name
    return append(builder, s, Deferred(kind, lambda *_, **__: s.results, resolve=resolve, has_effects=not s.results))


def require_types(given: Sequence[TensorType], declared: Sequence[TensorType], what: str) -> None:
    if not all_compatible(given, declared):
        raise DTensorError(f"{what} {list(given)}, but the module declares {list(declared)}", "Make the types agree.")


def _dispatch(builder: Builder, s: Statement) -> Sequence[Value] | Value:
    if s.name.partition(".")[0] in _DIALECTS:
        if lowering := LOWERINGS.get("reshard" if "out_sharding" in s.attrs else s.kind):
            return lowering(builder, s)
        if (attrs := own_attributes(s)) is not None:
            return builder.apply(s.kind, s.operands, attrs)
    return keep(builder, s, s.name, custom_calls.has_effects(s))


def own_attributes(s: Statement) -> dict[str, Any] | None:
    """The attributes of a statement that may come to just the op of its own name, and None for any other."""
    if s.kind in tensor_ops.ATTRIBUTES:
        return tensor_ops.ATTRIBUTES[s.kind](s)
    is_elementwise = s.kind not in LOWERINGS and s.kind in EXPANDERS and EXPANDERS[s.kind].is_elementwise
    return {} if is_elementwise else None


def constrain(builder: Builder, meshes: Meshes, values: Sequence[Value], attrs: Mapping[str, Any]) -> list[Value]:
    """`values` in the layouts that `attrs` give them, if any."""
    if "sdy.sharding" not in attrs and "mhlo.sharding" not in attrs:
        return list(values)
    layouts = meshes.annotated(attrs, [x.rank for x in values])
    return [builder.relayout(x, layout) if layout else x for x, layout in zip(values, layouts, strict=True)]


def call_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """What a call or a function tells the inliner."""
    frontend = attrs.get("mhlo.frontend_attributes")
    stays = any(attrs.get(name) for name in _NO_INLINE)
    stays |= isinstance(frontend, dict) and frontend.get("inlineable") == "false"
    return {"noinline": True} if stays else {}


@lowers("call", "composite")
def _call(builder: Builder, s: Statement) -> Sequence[Value]:
    callee = s.get("decomposition", "callee", default=s.words[0] if s.words else None)
    return builder.region_op("call", s.operands, (), s.results, callee=str(callee), **call_attributes(s.attrs))


@lowers("while")
def _while(builder: Builder, s: Statement) -> Sequence[Value]:
    condition, body = s.regions
    for values in (s.operands, condition.args, body.args, body.results):
        require_types([x.type for x in values], s.results, "the loop carries")
    require_types([x.type for x in condition.results], [TensorType((), bool)], "the loop's condition is")
    return builder.region_op("while", s.operands, s.regions, s.results)


@lowers("case", "if")
def _case(builder: Builder, s: Statement) -> Sequence[Value]:
    (index,) = s.operands
    require(s.regions and not any(region.args for region in s.regions), f"{s.name} needs branches with no arguments")
    require(not index.rank and kind_of(index.dtype) == ("b" if s.kind == "if" else "i"), f"{index.type} is no index")
    for region in s.regions:
        require_types([x.type for x in region.results], s.results, "a branch gives")
    regions = s.regions[::-1] if s.kind == "if" else s.regions
    return builder.region_op("case", [builder.convert(index, "int32")], regions, s.results)


@lowers("named_computation")
def _named_computation(builder: Builder, s: Statement) -> Sequence[Value]:
    (body,), refiner = s.regions, s.wait()
    operands = constrain(builder, s.meshes, s.operands, {"sdy.sharding": s.attrs.get("in_shardings")})
    results = refiner.run(body, dict(zip(body.args, operands, strict=True)))
    return constrain(builder, s.meshes, results, {"sdy.sharding": s.attrs.get("out_shardings")})


@lowers("sharding_group")
def _sharding_group(builder: Builder, s: Statement) -> Sequence[Value]:
    s.wait().tie(s.integer("group_id"), s.operands[0])
    return ()


@lowers("sharding_constraint", "reshard")
def _sharding_constraint(builder: Builder, s: Statement) -> Value:
    (x,) = s.operands
    layout = s.meshes.layout(s.get("sharding", "out_sharding", default=s.words[0] if s.words else None), x.rank)
    return builder.relayout(x, layout) if layout else x


@lowers("@Sharding")
def _older_sharding_constraint(builder: Builder, s: Statement) -> Value:
    (x,), (layout,) = s.operands, s.meshes.annotated(s.attrs, [s.operands[0].rank])
    if layout is None:
        return x
    opened = tilings.numbers(str(s.attrs.get("backend_config", "")).partition("unspecified_dims=")[2])
    s.attrs = {}
    spec: list[Entry] = [(*axes, ANY) if d in opened else axes for d, axes in enumerate(layout.dims)]
    return builder.relayout(x, Layout(spec, layout.mesh))


@lowers("optimization_barrier", "propagation_barrier", "@annotate_device_placement", "@LayoutConstraint")
def _barrier(builder: Builder, s: Statement) -> Sequence[Value]:
    return s.operands
