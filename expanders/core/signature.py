"""Signatures: all that an expander may know about an op. Interned, so work is done once for each."""

from __future__ import annotations

import functools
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
        self.array.flags.writeable = False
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

    __slots__ = ("__weakref__", "attrs", "expander", "kind", "memo", "operands", "results")

    def __init__(self, expander: Expander, attrs: Mapping[str, Any], operands: Types, results: Types) -> None:
        if expander.if_stateless and attrs.get("is_stateless"):
            expander = expander.if_stateless
        self.expander, self.kind, self.attrs = expander, expander.kind, attrs
        self.operands, self.results = operands, results
        self.memo: dict[object, Any] = {}

    def __repr__(self) -> str:
        return describe(self.kind, self.operands, self.attrs)


_interned: dict[object, weakref.ref[Signature]] = {}


def signature(
    kind: str | Expander, operands: Types, attrs: Mapping[str, Any], results: Types | None = None
) -> Signature:
    """The signature of `kind` on `operands`. Attributes are hashable: tuples, never lists.

    The op's shape rule gives the result types and checks the rest. Pass `results` only where it cannot:
    for ops with regions, unknown ops and `?` dimensions, or where they are known to be right.
    """
    expander = (EXPANDERS.get(kind) or lookup(kind)) if isinstance(kind, str) else kind
    frozen = frozenset(attrs.items()) if attrs else None
    key = (expander, operands, frozen, results)
    ref = _interned.get(key)
    if ref and (sig := ref()):
        return sig
    if results is None:
        results = _infer(expander, operands, attrs)
        ref = _interned.get(full_key := (expander, operands, frozen, results))
        if not (ref and (sig := ref())):
            sig = Signature(expander, attrs, operands, results)
            _interned[full_key] = weakref.ref(sig, functools.partial(_forget, full_key))
    else:
        sig = Signature(expander, attrs, operands, results)
    _interned[key] = weakref.ref(sig, functools.partial(_forget, key))
    return sig


_forget = _interned.pop  # a callback passes the dead reference, which serves as the default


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
    if dims and (len(set(dims)) != len(dims) or min(dims) < 0 or max(dims) >= rank):
        raise DTensorError(f"{dims} are not distinct dimensions of rank {rank}", f"Use 0 to {rank - 1}, once each.")
