"""Signatures: all that an expander may know about an op. Interned, so work is done once for each."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from expanders.core.registry import EXPANDERS, lookup
from layouts import Array, DTensorError, TensorType

if TYPE_CHECKING:
    from expanders.core.expander import Expander

Types = tuple[TensorType, ...]


class Literal:
    """An array as a hashable attribute. It compares by bits, so -0.0 and each NaN keep apart."""

    __slots__ = ("_key", "array", "type")

    def __init__(self, array: Array) -> None:
        self.type = TensorType(array.shape, array.dtype)
        self.array = np.array(array, self.type.dtype, order="C")
        self.array.setflags(write=False)
        is_small = self.type.nbytes <= 64
        bits = self.array.tobytes() if is_small else hashlib.sha256(self.array.reshape(-1).view(np.uint8).data).digest()
        self._key = (self.type, bits)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __repr__(self) -> str:
        return str(self.array.tolist()) if self.array.size <= 8 else f"<{self.type}>"


class Signature:
    """An op kind with its attributes and types. `memo` keeps what has been derived from them."""

    __slots__ = ("__weakref__", "attrs", "expander", "is_inferred", "kind", "memo", "operands", "results")

    def __init__(self, expander: Expander, attrs: Mapping[str, Any], operands: Types, results: Types) -> None:
        if expander.if_stateless and attrs.get("is_stateless"):
            expander = expander.if_stateless
        self.expander, self.kind, self.attrs = expander, expander.kind, attrs
        self.operands, self.results = operands, results
        self.is_inferred = False  # whether the shape rule has vouched for the results
        self.memo: dict[object, Any] = {}

    def __repr__(self) -> str:
        return describe(self.kind, self.operands, self.attrs)


class _Entry(weakref.ref[Signature]):
    __slots__ = ("key",)
    key: object


_interned: dict[object, _Entry] = {}


def _forget(entry: _Entry) -> None:
    _interned.pop(entry.key, None)


def signature(
    kind: str | Expander, operands: Types, attrs: Mapping[str, Any], results: Types | None = None
) -> Signature:
    """The signature of `kind` on `operands`. Attributes are hashable: tuples, never lists.

    The op's shape rule gives the result types and checks the rest. Pass `results` only where it cannot:
    for ops with regions, unknown ops and `?` dimensions, or where they are known to be right.
    """
    expander = (EXPANDERS.get(kind) or lookup(kind)) if isinstance(kind, str) else kind
    key: object = (expander, operands, frozenset(attrs.items())) if attrs else (expander, operands)
    sig = (entry := _interned.get(key)) and entry()
    is_inferred = results is None
    if results is None:
        if sig and sig.is_inferred:
            return sig
        results = _infer(expander, operands, attrs)
    first = sig
    if sig and sig.results != results:  # only where the results do not follow from the rest
        sig = (entry := _interned.get(key := (key, results))) and entry()
    if not sig:
        sig = Signature(expander, attrs, operands, results)
        entry = _interned[key] = _Entry(sig, _forget)
        entry.key = key
        if first:
            sig.memo[_Entry] = first  # which must live on, since it leads here
    sig.is_inferred |= is_inferred
    return sig


def _infer(expander: Expander, operands: Types, attrs: Mapping[str, Any]) -> Types:
    try:
        inferred = expander.infer(*operands, **attrs)
    except DTensorError as error:
        raise DTensorError(f"{describe(expander.kind, operands, attrs)}: {error.problem}", error.remedy) from None
    except (TypeError, IndexError, ValueError, KeyError) as error:
        raise DTensorError(
            f"{describe(expander.kind, operands, attrs)} is malformed ({error})",
            "Check the number of its operands, and its attributes.",
        ) from error
    return (inferred,) if isinstance(inferred, TensorType) else tuple(inferred)


def describe(kind: str, operands: Types, attrs: Mapping[str, Any]) -> str:
    return f"{kind}({', '.join([*map(repr, operands), *(f'{k}={v}' for k, v in attrs.items())])})"


def require(condition: object, problem: str, remedy: str = "Correct the op's operands or attributes.") -> None:
    """For shape rules: `signature` adds the op and its types to the message."""
    if not condition:
        raise DTensorError(problem, remedy)


def require_dims(dims: tuple[int, ...], rank: int) -> None:
    for d in dims:
        if not 0 <= d < rank or dims.count(d) > 1:
            raise DTensorError(f"{dims} are not distinct dimensions of rank {rank}", f"Use 0 to {rank - 1}, once each.")
