"""StableHLO's and CHLO's tensor ops with static shapes, in their pretty and generic spellings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from dtensor.frontends.stablehlo.literals import TOKEN, dense_array
from dtensor.frontends.stablehlo.statement import LOWERINGS, Statement, integers, lowers
from dtensor.frontends.stablehlo.tokens import Dense
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from expanders.core.body import Body
from expanders.core.signature import Literal, require
from layouts import Shape

Attrs = dict[str, Any]
AttrReader = Callable[[Statement], Attrs]
ATTRIBUTES: dict[str, AttrReader] = {}
"""Gives the attributes of a statement, supposing that it comes to just the op of its own name."""


def direct(kind: str) -> Callable[[AttrReader], AttrReader]:
    """For an op that has the same name and operands here: the function gives its attributes."""

    def add(read: AttrReader) -> AttrReader:
        ATTRIBUTES[kind] = read
        LOWERINGS[kind] = lambda builder, s: builder.apply(kind, s.operands, read(s))
        return read

    return add


_SIMPLE: dict[str, AttrReader] = {
    "bitcast_convert": lambda s: {"dtype": s.dtype},
    "broadcast_in_dim": lambda s: {"shape": s.results[0].shape, "dims": s.ints("dims", "broadcast_dimensions")},
    "cholesky": lambda s: {"lower": bool(s.get("lower", default=False))},
    "concatenate": lambda s: {"dim": s.integer("dim", "dimension")},
    "convert": lambda s: {"dtype": s.dtype},
    "dynamic_slice": lambda s: {"sizes": s.ints("sizes", "slice_sizes")},
    "dynamic_update_slice": lambda s: {},
    "iota": lambda s: {"shape": s.results[0].shape, "dim": s.integer("dim", "iota_dimension"), "dtype": s.dtype},
    "reshape": lambda s: {"shape": s.results[0].shape},
    "reverse": lambda s: {"dims": s.ints("dims", "dimensions")},
    "top_k": lambda s: {"k": s.integer("k")},
    "transpose": lambda s: {"perm": s.ints("dims", "permutation")},
}
for _kind, _read in _SIMPLE.items():
    direct(_kind)(_read)


def _constant_attributes(s: Statement) -> Attrs:
    (result,), value = s.results, s.words[0] if s.words else s.get("value")
    return {"value": Literal(value.array if isinstance(value, Dense) else dense_array(value, result))}


@lowers("constant")
def _constant(builder: Builder, s: Statement) -> Value:
    (x,) = builder.apply("constant", (), _constant_attributes(s))
    return x if x.rank else builder.broadcast(x, s.results[0].shape, ())


@lowers("create_token", "after_all")
def _token(builder: Builder, s: Statement) -> Value:
    return builder.full(TOKEN.shape, False, TOKEN.dtype)


@direct("compare")
def _compare(s: Statement) -> Attrs:
    direction = s.words[0] if s.words else s.get("comparison_direction")
    require(direction in ("EQ", "NE", "LT", "LE", "GT", "GE"), f"{direction} is not a comparison")
    return {"direction": direction, "total_order": "TOTALORDER" in (*s.words, s.attrs.get("compare_type"))}


@direct("reduce_precision")
def _reduce_precision(s: Statement) -> Attrs:
    bits = s.attrs["format"][1:].split("m") if "format" in s.attrs else (s.get("exponent_bits"), s.get("mantissa_bits"))
    return dict(zip(("exponent_bits", "mantissa_bits"), map(int, bits), strict=True))


@direct("slice")
def _slice(s: Statement) -> Attrs:
    if s.words:
        flat = integers(s.words[0])
        return {"start": flat[::3], "limit": flat[1::3], "strides": flat[2::3]}
    return {"start": s.ints("start_indices"), "limit": s.ints("limit_indices"), "strides": s.ints("strides")}


@direct("pad")
def _pad(s: Statement) -> Attrs:
    low, high = s.ints("low", "edge_padding_low"), s.ints("high", "edge_padding_high")
    return {"low": low, "high": high, "interior": s.ints("interior", "interior_padding")}


@lowers("broadcast")
def _broadcast(builder: Builder, s: Statement) -> Value:
    (x,), added = s.operands, s.ints("sizes", "broadcast_sizes")
    return builder.broadcast(x, added + x.shape, range(len(added), len(added) + x.rank))


def _precision(s: Statement) -> Attrs:
    precision = tuple(map(str, s.get("precision", "precision_config", default=())))
    require(set(precision) <= {"DEFAULT", "HIGH", "HIGHEST"}, f"{precision} is not a precision")
    return {"precision": precision} if set(precision) - {"DEFAULT"} else {}


@direct("dot_general")
def dot_attributes(s: Statement) -> Attrs:
    s.open("dot_dimension_numbers")

    def dims(role: str) -> tuple[Shape, Shape]:
        left, right = s.attrs.get(f"{role}_dims") or [s.attrs.get(f"{x}hs_{role}_dimensions", ()) for x in "lr"]
        return integers(left), integers(right)

    return {"batch": dims("batching"), "contract": dims("contracting"), "dtype": s.dtype, **_precision(s)}


@lowers("dot")
def _dot(builder: Builder, s: Statement) -> Value:
    contract = (s.operands[0].rank - 1,), (0,)
    return builder.op("dot_general", *s.operands, batch=((), ()), contract=contract, dtype=s.dtype, **_precision(s))


@lowers("einsum", "unary_einsum")
def _einsum(builder: Builder, s: Statement) -> Value:
    inputs, output = s.get("config", "einsum_config").replace(" ", "").split("->")
    terms, values = inputs.split(","), []
    require(all(len(set(term)) == len(term) for term in terms), "the einsum repeats a letter or has an ellipsis")
    for i, (term, x) in enumerate(zip(terms, s.operands, strict=True)):
        elsewhere = output + "".join(terms[:i] + terms[i + 1 :])
        if alone := tuple(d for d, letter in enumerate(term) if letter not in elsewhere):
            x = builder.op("reduce", x, builder.constant(0, x.dtype), dims=alone, body=Body.of("add", x.dtype))
        values.append(x)
        terms[i] = "".join(letter for letter in term if letter in elsewhere)
    product, letters = values[0], list(terms[0])
    if len(terms) == 2:
        shared = [letter for letter in terms[0] if letter in terms[1]]
        kept, summed = ([letter for letter in shared if (letter in output) == keep] for keep in (True, False))
        batch, contract = (tuple(tuple(map(term.index, group)) for term in terms) for group in (kept, summed))
        product = builder.op("dot_general", *values, batch=batch, contract=contract, dtype=s.dtype)
        letters = kept + [letter for letter in "".join(terms) if letter not in shared]
    return builder.transpose(product, map(letters.index, output))


def _promoted(builder: Builder, values: Sequence[Value], body: Body) -> list[Value]:
    """A reducer may have wider types than its operands."""
    return [builder.convert(x, dtype) for x, dtype in zip(values, body.args, strict=True)]


def _reduce_attributes(s: Statement) -> Attrs:
    body = s.body() if s.regions else Body.of(s.words[1].partition(".")[2], s.dtype)
    return {"dims": s.ints("dimensions"), "body": body}


@lowers("reduce")
def _reduce(builder: Builder, s: Statement) -> Sequence[Value]:
    attrs = _reduce_attributes(s)
    return builder.apply("reduce", _promoted(builder, s.operands, attrs["body"]), attrs)


ATTRIBUTES.update(constant=_constant_attributes, reduce=_reduce_attributes)


def _window(s: Statement) -> Attrs:
    rank = s.operands[0].rank
    strides = s.ints("window_strides", default=(1,) * rank)
    return {"window": s.ints("window_dimensions"), "strides": strides, "padding": s.pairs("padding", count=rank)}


@lowers("reduce_window")
def _reduce_window(builder: Builder, s: Statement) -> Sequence[Value]:
    body, ones = s.body(), (1,) * s.operands[0].rank
    dilations = {name: s.ints(f"{name}s", default=ones) for name in ("base_dilation", "window_dilation")}
    return builder.ops("reduce_window", *_promoted(builder, s.operands, body), **_window(s), **dilations, body=body)


@direct("select_and_scatter")
def _select_and_scatter(s: Statement) -> Attrs:
    return {**_window(s), "select": s.body(0), "scatter": s.body(1)}


@direct("sort")
def _sort(s: Statement) -> Attrs:
    dim = s.integer("dimension", default=-1)
    return {"dim": dim + s.operands[0].rank * (dim < 0), "body": s.body()}


@lowers("map")
def _map(builder: Builder, s: Statement) -> Sequence[Value]:
    return s.body().inline(builder, s.operands)


# StableHLO's names for our attributes.
GATHER_NAMES = {
    "offset_dims": "offset_dims",
    "collapsed_dims": "collapsed_slice_dims",
    "operand_batch_dims": "operand_batching_dims",
    "indices_batch_dims": "start_indices_batching_dims",
    "index_map": "start_index_map",
}
SCATTER_NAMES = {
    "window_dims": "update_window_dims",
    "inserted_dims": "inserted_window_dims",
    "operand_batch_dims": "input_batching_dims",
    "indices_batch_dims": "scatter_indices_batching_dims",
    "index_map": "scatter_dims_to_operand_dims",
}


@direct("gather")
def gather_attributes(s: Statement) -> Attrs:
    s.open("dimension_numbers")
    return _index_attributes(s, GATHER_NAMES) | {"slice_sizes": s.ints("slice_sizes", default=())}


def _index_attributes(s: Statement, names: dict[str, str]) -> Attrs:
    dims = {ours: s.ints(theirs, default=()) for ours, theirs in names.items()}
    return {**dims, "index_vector_dim": s.integer("index_vector_dim", default=0)}


@lowers("scatter")
def _scatter(builder: Builder, s: Statement) -> Sequence[Value]:
    s.open("scatter_dimension_numbers")
    body, count = s.body(), len(s.results)
    values = _promoted(builder, [*s.operands[:count], *s.operands[count + 1 :]], body)
    values.insert(count, s.operands[count])
    return builder.ops("scatter", *values, **_index_attributes(s, SCATTER_NAMES), body=body)


@lowers("torch_index_select")
def _torch_index_select(builder: Builder, s: Statement) -> Value:
    (x, indices), dim, batch = s.operands, s.integer("dim"), s.integer("batch_dims")
    dim, batch = dim + x.rank * (dim < 0), batch + indices.rank * (batch < 0)
    picked = range(dim, dim + indices.rank - batch)
    return builder.op(
        "gather",
        x,
        indices,
        offset_dims=tuple(d for d in range(batch, s.results[0].rank) if d not in picked),
        collapsed_dims=(dim,),
        operand_batch_dims=tuple(range(batch)),
        indices_batch_dims=tuple(range(batch)),
        index_map=(dim,),
        index_vector_dim=indices.rank,
        slice_sizes=tuple(1 if d < batch or d == dim else size for d, size in enumerate(x.shape)),
    )


@direct("convolution")
def convolution_attributes(s: Statement) -> Attrs:
    s.open("window")
    labels = re.findall(r"\[([^\]]*)\]", s.get("dim_numbers", "dimension_numbers").replace(" ", ""))
    count = s.operands[0].rank - 2
    spatial, ones = list(map(str, range(count))), (1,) * count
    orders = zip(("x_dims", "w_dims", "out_dims"), ("bf", "oi", "bf"), labels, strict=True)
    return {
        **{name: tuple(map(given.split(",").index, [*first, *spatial])) for name, first, given in orders},
        "strides": s.ints("stride", "window_strides", default=ones),
        "padding": s.pairs("pad", "padding", count=count),
        "x_dilation": s.ints("lhs_dilate", "lhs_dilation", default=ones),
        "w_dilation": s.ints("rhs_dilate", "rhs_dilation", default=ones),
        "reverse": tuple(map(bool, s.ints("reverse", "window_reversal", default=(0,) * count))),
        "feature_groups": s.integer("feature_group_count", default=1),
        "batch_groups": s.integer("batch_group_count", default=1),
        "dtype": s.dtype,
        **_precision(s),
    }


@direct("fft")
def _fft(s: Statement) -> Attrs:
    lengths, rank = s.ints("length", "fft_length"), s.operands[0].rank
    dims = tuple(range(rank - len(lengths), rank))
    return {"mode": s.get("type", "fft_type").lower(), "dims": dims, "lengths": lengths, "norm": "backward"}


@direct("triangular_solve")
def _triangular_solve(s: Statement) -> Attrs:
    flags = {"left": s.get("left_side"), "lower": s.get("lower"), "unit_diagonal": s.get("unit_diagonal")}
    return {name: bool(flag) for name, flag in flags.items()} | {"transpose": str(s.get("transpose_a"))}


@direct("rng_bit_generator")
def _rng_bit_generator(s: Statement) -> Attrs:
    bits = s.results[1]
    return {"algorithm": str(s.get("algorithm", "rng_algorithm")), "result_shape": bits.shape, "dtype": bits.dtype}
