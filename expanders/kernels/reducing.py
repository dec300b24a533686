"""The kernel of `reduce`, and the bodies that it has fast paths for."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from expanders.core.body import Body
from expanders.core.template import Local, LocalEmitter
from expanders.kernels.scalars import widen
from layouts import Array, Shape
from layouts.shards import identity
from layouts.types import DType, kind_of

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def identity_of(body: Body) -> Array | None:
    """The scalar that `body` leaves any value unchanged by, if one is known."""
    dtype = body.args[0]
    if body.reduction:
        return identity(body.reduction, dtype)
    value = {"multiply": 1, "and": -1, "or": 0, "xor": 0}.get(body.simple)
    return None if value is None else np.array(value).astype(dtype)


@functools.cache
def search_body(extremum: str, dtype: DType, index_dtype: DType) -> Body:
    """Keeps the (value, index) pair with the "max" or "min" value. A NaN wins, and the lower index breaks a tie."""

    def keep(emit: LocalEmitter, x: Local, i: Local, y: Local, j: Local) -> list[Local]:
        wins = emit.op("or", emit.compare("GT" if extremum == "max" else "LT", x, y), emit.compare("NE", x, x))
        ties = emit.op("and", emit.compare("EQ", x, y), emit.compare("LT", i, j))
        return [emit.select(wins, x, y), emit.select(emit.op("or", wins, ties), i, j)]

    return Body.build((dtype, index_dtype) * 2, keep)


def _expressions(body: Body) -> list[object]:
    """The results as trees, which do not depend on the order of the steps."""
    values: list[object] = list(range(len(body.args)))
    for sig, operands in body.steps:
        values.append((sig.kind, dict(sig.attrs), [values[i] for i in operands]))
    return [values[i] for i in body.results]


@functools.cache
def searched_extremum(body: Body) -> str:
    """Which extremum `body` is the `search_body` of, or ""."""
    if len(body.args) == 4 and len(body.steps) == 9 and kind_of(body.args[0]) != "c" and kind_of(body.args[1]) in "iu":
        for extremum in ("max", "min"):
            if _expressions(body) == _expressions(search_body(extremum, *body.args[:2])):
                return extremum
    return ""


def search(extremum: str, x: Array, dim: int) -> Array:
    position: Array = (np.argmax if extremum == "max" else np.argmin)(widen(x), dim, keepdims=True)
    return position


def _counts_up(index: Array, dim: int) -> bool:
    """Whether `index` is one rising row, broadcast along the other dimensions."""
    row = index[tuple(slice(None) if step or d == dim else 0 for d, step in enumerate(index.strides))]
    return row.ndim == 1 and bool((row[:-1] <= row[1:]).all())


def _fold_rows(body: Body, rows: Sequence[Array]) -> list[Array]:
    """Combine neighbours along dimension 0 until one row is left, keeping their order."""
    while (count := len(rows[0])) > 1:
        even = count - count % 2
        pairs = body.run(*(x[0:even:2] for x in rows), *(x[1:even:2] for x in rows))
        rows = [np.concatenate([y, x[even:]]) for y, x in zip(pairs, rows, strict=True)] if count % 2 else pairs
    return [x[0, ...] for x in rows]


def reduce(*operands: Array, dims: Shape, body: Body) -> list[Array]:
    arrays, inits = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    kept = [n for d, n in enumerate(arrays[0].shape) if d not in dims]
    count = math.prod(arrays[0].shape[d] for d in dims)
    if not arrays[0].size:
        return [np.broadcast_to(init, kept) for init in inits]
    if ufunc := UFUNCS.get(body.simple):
        x, init = map(widen, operands)
        return [ufunc(init, ufunc.reduce(x, dims, x.dtype)).astype(inits[0].dtype, copy=False)]
    if len(dims) == 1 and (extremum := searched_extremum(body)) and _counts_up(arrays[1], dims[0]):
        position = search(extremum, arrays[0], dims[0])
        totals = [np.take_along_axis(x, position, dims[0]).reshape(kept) for x in arrays]
    else:
        totals = _fold_rows(
            body, [np.moveaxis(x, sorted(dims), range(len(dims))).reshape(count, *kept) for x in arrays]
        )
    return body.run(*inits, *totals)
