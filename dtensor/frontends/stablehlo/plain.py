"""Finds the signature of a new line that comes to one plain op, without parsing it as a statement.

Lines that differ share most of their clauses and types, so each of those is parsed once. Whatever is not plainly
right is left to the full parser, which may read it, or knows better what is wrong.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dtensor.frontends.stablehlo.literals import tensor_type
from dtensor.frontends.stablehlo.lowering import MALFORMED, own_attributes
from dtensor.frontends.stablehlo.shardings import Meshes
from dtensor.frontends.stablehlo.statement import Statement
from dtensor.frontends.stablehlo.tokens import Tokens
from dtensor.ir.ops import Value
from expanders.core.emitter import types_of
from expanders.core.signature import Signature, Types, require, signature
from layouts import DTensorError, TensorType
from layouts.types import DType

_NAME = re.compile(r" = ((?:stablehlo|chlo)\.(?!reduce(?!_|\(\n\) applies ))(\w++))(?![^ (])", re.ASCII).match
_CALL = re.compile(r"(?::([2-9])|) = call @(\w++)\(\n(?:, \n)*+\)", re.ASCII).fullmatch
_VALUE = r"\[[\w:, -]*+\]|(?!(?:init|x)\b)[\w.-]++"
# A keyword with its value or two, a scalar's value, a word, or else what does not belong in a plain line.
_CLAUSES = re.compile(
    rf"(?![\n, ()])(?:(?!\w*sharding)(\w++) = ({_VALUE})(?: x ({_VALUE})|)|(dense<[\w.+-]++>)|({_VALUE})|.)",
    re.ASCII,  # or else the rest of an operand's name would pass for a word
).findall
_SHAPE_FREE = {"broadcast_in_dim", "compare", "convert", "dot_general", "reduce", "reshape", "transpose"}
"""The ops whose attributes take nothing from shapes but their result's `shape`."""

Lowered = tuple[str, Mapping[str, Any]]
_NOT_PLAIN: Lowered = ("", {})


class PlainLines:
    def __init__(self, meshes: Meshes) -> None:
        self._meshes = meshes
        self._lowered: dict[tuple[str, DType], Lowered] = {}

    def signature(self, line: str, operands: Sequence[Value]) -> Signature | None:
        """`line` starts after the result's name, and has a line break in place of its operands."""
        text, _, declaration = line.rpartition(" : ")
        types = types_of(operands)
        for tensor in types:
            if type(tensor) is not TensorType or not tensor.is_static:
                return None
        try:
            if call := "@" in text and _CALL(text):
                return _call_signature(call, declaration, types)
            declared, result = _declared_types(declaration)
            if (declared and declared != types) or not result.is_static:
                return None
            kind, attrs = self._lowered.get((text, result.dtype)) or self._lower(text, operands, result)
            if not kind:
                return None
            sig = signature(kind, types, {**attrs, "shape": result.shape} if "shape" in attrs else attrs)
        except (DTensorError, *MALFORMED):
            return None
        return sig if sig.results == (result,) else None

    def _lower(self, text: str, operands: Sequence[Value], result: TensorType) -> Lowered:
        name = _NAME(text)
        if not name or (result.rank and "dense<" in text):  # which is long, or else a scalar and its broadcast
            return _NOT_PLAIN
        keywords, words = {}, []
        for keyword, value, second, dense, word in _CLAUSES(text, name.end()):
            if keyword:
                keywords[keyword] = (_attribute(value), _attribute(second)) if second else _attribute(value)
            elif word or dense:
                words.append(dense or _attribute(word))
            else:
                return _NOT_PLAIN
        kind = name[2]
        attrs = own_attributes(Statement(name[1], kind, operands, (result,), keywords, words, (), self._meshes))
        lowered = _NOT_PLAIN if attrs is None else (kind, attrs)
        if not attrs or kind in _SHAPE_FREE:
            self._lowered[text, result.dtype] = lowered
        return lowered


def _call_signature(call: re.Match[str], declaration: str, types: Types) -> Signature | None:
    taken, _, given = declaration.removesuffix("\r").partition(" -> ")
    results = _listed_types(given if call[1] else f"({given})")
    if _listed_types(taken) != types or len(results) != int(call[1] or 1) or not all(t.is_static for t in results):
        return None
    return signature("call", types, {"callee": call[2]}, results)


@functools.lru_cache(1 << 12)
def _attribute(text: str) -> Any:
    tokens = Tokens([text])
    value = tokens.attribute()
    require(not tokens.pending, "this is more than one attribute")
    return value


@functools.lru_cache(1 << 12)
def _declared_types(text: str) -> tuple[Types, TensorType]:
    """The operands' types if the text has them, and the one result's. Any other text is an error."""
    text = text.removesuffix("\r")
    taken, arrow, given = text.partition(" -> ")
    if arrow:
        return _listed_types(taken), _one_type(given)
    condition, comma, given = text.rpartition(", ")
    if comma:  # as in a select
        _one_type(condition)
    return (), _one_type(given)


def _listed_types(text: str) -> Types:
    if text[0] + text[-1] != "()":
        raise ValueError
    return tuple(map(_one_type, text[1:-1].split(", ")))


@functools.lru_cache(1 << 12)
def _one_type(text: str) -> TensorType:
    require("," not in text and " " not in text, "this is more than a type")
    return tensor_type(text)
