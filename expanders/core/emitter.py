"""The Emitter protocol: how expanders, rewrites and frontends create ops."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from expanders.core.signature import Literal, Signature, Types, signature
from layouts import Shape, TensorType
from layouts.types import DType


class Operand:
    """Anything that an op can take."""

    __slots__ = ("type",)
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return self.type.rank


V = TypeVar("V", bound=Operand)


def types_of(values: Sequence[Operand]) -> Types:
    """Spelled out for one or two, which is twice as quick and nearly always enough."""
    count = len(values)
    if count == 2:
        return values[0].type, values[1].type
    if count == 1:
        return (values[0].type,)
    return tuple([x.type for x in values]) if count else ()


class Emitter(abc.ABC, Generic[V]):
    """Appends ops to something. The shorthands emit nothing where the op would change nothing."""

    @abc.abstractmethod
    def add(self, sig: Signature, operands: Sequence[V]) -> Sequence[V]:
        """Append one op and return its results."""

    def apply(self, kind: str, operands: Sequence[V], attrs: Mapping[str, Any]) -> Sequence[V]:
        """`ops`, for operands and attributes that are collected already."""
        return self.add(signature(kind, types_of(operands), attrs), operands)

    def ops(self, kind: str, /, *operands: V, **attrs: Any) -> Sequence[V]:
        """An op with any number of results."""
        return self.apply(kind, operands, attrs)

    def op(self, kind: str, /, *operands: V, **attrs: Any) -> V:
        """An op with one result."""
        (result,) = self.apply(kind, operands, attrs)
        return result

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> V:
        return self.apply("constant", (), {"value": Literal(np.asarray(value, dtype))})[0]

    def full(self, shape: Iterable[int], value: ArrayLike, dtype: DTypeLike) -> V:
        return self.broadcast(self.constant(value, dtype), shape, ())

    def iota(self, shape: Iterable[int], dim: int, dtype: DTypeLike) -> V:
        return self.op("iota", shape=tuple(shape), dim=dim, dtype=np.dtype(dtype))

    def binary(self, kind: str, x: V, y: V | float) -> V:
        """An elementwise op; a Python number takes the dtype of `x`."""
        return self.op(kind, x, self._operand(y, x))

    def compare(self, direction: str, x: V, y: V | float) -> V:
        return self.op("compare", x, self._operand(y, x), direction=direction, total_order=False)

    def select(self, condition: V, x: V, y: V | ArrayLike) -> V:
        return self.op("select", condition, x, self._operand(y, x))

    def convert(self, x: V, dtype: DTypeLike) -> V:
        return x if x.dtype == dtype else self.op("convert", x, dtype=np.dtype(dtype))

    def broadcast(self, x: V, shape: Iterable[int], dims: Iterable[int]) -> V:
        shape, dims = tuple(shape), tuple(dims)
        if shape == x.shape and dims == tuple(range(x.rank)):
            return x
        return self.op("broadcast_in_dim", x, shape=shape, dims=dims)

    def reshape(self, x: V, shape: Iterable[int]) -> V:
        shape = tuple(shape)
        return x if shape == x.shape else self.op("reshape", x, shape=shape)

    def transpose(self, x: V, perm: Iterable[int]) -> V:
        perm = tuple(perm)
        return x if perm == tuple(range(x.rank)) else self.op("transpose", x, perm=perm)

    def slice_dim(self, x: V, dim: int, start: int, limit: int, stride: int = 1) -> V:
        shape, rank = x.type.shape, x.type.rank
        if (start, limit, stride) == (0, shape[dim], 1):
            return x
        starts, strides = _one_hot(rank, dim, start, 0), _one_hot(rank, dim, stride, 1)
        return self.op("slice", x, start=starts, limit=(*shape[:dim], int(limit), *shape[dim + 1 :]), strides=strides)

    def pad_dim(self, x: V, dim: int, low: int, high: int, value: V | ArrayLike = 0, interior: int = 0) -> V:
        if not (low or high or interior):
            return x
        lows, highs, holes = (_one_hot(x.rank, dim, n, 0) for n in (low, high, interior))
        return self.op("pad", x, self._operand(value, x), low=lows, high=highs, interior=holes)

    def concatenate(self, parts: Sequence[V], dim: int) -> V:
        return parts[0] if len(parts) == 1 else self.op("concatenate", *parts, dim=dim)

    def dynamic_slice_dim(self, x: V, dim: int, start: V, size: int) -> V:
        starts = self._starts(x, dim, start)
        return self.op("dynamic_slice", x, *starts, sizes=x.type.with_dim(dim, size).shape)

    def dynamic_update_dim(self, x: V, update: V, dim: int, start: V) -> V:
        return self.op("dynamic_update_slice", x, update, *self._starts(x, dim, start))

    def _starts(self, x: V, dim: int, start: V) -> list[V]:
        return [start if d == dim else self.constant(0, start.dtype) for d in range(x.rank)]

    def _operand(self, value: Any, like: V) -> V:
        operand: V = value if isinstance(value, Operand) else self.constant(value, like.dtype)  # type: ignore[assignment]
        return operand


def _one_hot(rank: int, dim: int, value: int, rest: int) -> Shape:
    return (rest,) * dim + (value,) + (rest,) * (rank - dim - 1)
