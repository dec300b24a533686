"""Tensor types: interned, so equality is identity."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, Self, cast

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from layouts.errors import DTensorError, did_you_mean

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

DYNAMIC = -1
"""The size of a `?` dimension. Only imported types hold it, and never during planning."""

_NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_NARROW = [name for name in ml_dtypes.__all__ if name.startswith(("bfloat", "float", "int", "uint"))]
DTYPES: dict[str, DType] = {name: np.dtype(name) for name in [*_NUMPY.split(), *_NARROW]}
_CANONICAL = {dtype: dtype for dtype in DTYPES.values()}  # NumPy has equal dtypes that are not one object
_KINDS = {
    dtype: next((kind for kind in "ciu" if name.startswith(kind)), "b" if name == "bool" else "f")
    for name, dtype in DTYPES.items()
}


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        result = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        result = None
    if result is None or result not in _KINDS:
        raise DTensorError(f"{dtype!r} is not an element type", did_you_mean(str(dtype), DTYPES))
    return _CANONICAL[result]


def as_ndarray(value: Any) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise DTensorError(f"this {type(value).__name__} is not an array", "Give its rows one length.") from None


def kind_of(dtype: DType) -> str:
    """One of "b", "i", "u", "f" and "c". Unlike `dtype.kind` it knows bfloat16 and the narrow types."""
    return _KINDS[dtype]


class TensorType:
    """A shape and an element type."""

    __slots__ = ("dtype", "is_static", "nbytes", "rank", "shape", "size")
    _interned: ClassVar[dict[object, Any]] = {}

    shape: Shape
    dtype: DType
    rank: int
    size: int
    nbytes: int
    is_static: bool

    def __new__(cls, shape: Iterable[int | None], dtype: DTypeLike = "float32") -> Self:
        try:
            known: Self | None = cls._interned.get((cls, shape, dtype))
        except TypeError:
            known = None
        return known or cls._create(shape, dtype)

    @classmethod
    def _create(cls, shape: Iterable[int | None], dtype: DTypeLike) -> Self:
        try:
            sizes = tuple([DYNAMIC if n is None else operator.index(n) for n in shape])
        except TypeError:
            raise DTensorError(f"{shape!r} is not a shape", "Give a sequence of whole numbers.") from None
        if sizes and min(sizes) < DYNAMIC:
            raise DTensorError(f"the shape {sizes} has a negative size", "Sizes start at 0.")
        return cls.of(sizes, dtype if isinstance(dtype, np.dtype) and dtype in _KINDS else as_dtype(dtype))

    @classmethod
    def of(cls, shape: Shape, dtype: DType) -> Self:
        """The unchecked constructor: the sizes are Python's integers, and `dtype` is one of DTYPES."""
        self: Self | None = cls._interned.get(key := (cls, shape, dtype))
        if self is None:
            self = object.__new__(cls)
            self.shape, self.rank, self.dtype = shape, len(shape), dtype
            self.size = size = math.prod(shape)
            self.nbytes, self.is_static = size * dtype.itemsize, DYNAMIC not in shape
            self = cast(Self, cls._interned.setdefault(key, self))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shape, self.dtype)

    def with_shape(self, shape: Iterable[int]) -> Self:
        return type(self)(tuple(shape), self.dtype)

    def with_dim(self, dim: int, size: int) -> Self:
        return self.with_shape((*self.shape[:dim], size, *self.shape[dim + 1 :]))

    def with_dtype(self, dtype: DTypeLike) -> Self:
        return type(self)(self.shape, dtype)

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{','.join('?' if n == DYNAMIC else str(n) for n in self.shape)}]"


class ResourceType(TensorType):
    """A handle to a variable that holds a tensor of this shape and element type."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"resource<{super().__repr__()}>"
