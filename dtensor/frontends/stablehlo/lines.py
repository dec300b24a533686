"""Reads statements that fill one line, as nearly all do, with as little parsing as it can.

A line is its values and the text around them. That text is remembered with the Signature that it gave, so a line
that differs from an earlier one only in its values costs one regular expression and one look-up. For a new line
that comes to one plain op, only the attributes are parsed, and mostly once for all shapes. Equal scalar constants of a
block become one op, and so do their broadcasts.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dtensor.frontends.stablehlo.literals import tensor_type
from dtensor.frontends.stablehlo.lowering import MALFORMED, own_attributes
from dtensor.frontends.stablehlo.reader import Parsed, Reader
from dtensor.frontends.stablehlo.tokens import VALUE
from dtensor.ir.ops import Block, Location, Op, Value
from expanders.core.emitter import types_of
from expanders.core.signature import Signature, Types, signature
from layouts import DTensorError, TensorType
from layouts.types import DType

# A result's name, the text up to the first operand, one or two operands, and the rest. All are empty for other lines.
_ROWS = re.compile(
    rf"""(?: [ \t]*+ (%[\w$.-]++) ((?::[0-9]++|)\ =\ [^%\n]*+) (?:({VALUE}) (?:(?:,|\ init:)\ ({VALUE})|) (.*+)|)
         | .*+ ) \n""",
    re.ASCII | re.VERBOSE,
).findall
_BATCH = 128  # lines; their rows then fit in memory that is used again
_VALUES = re.compile(f"({VALUE})").split
_TENSOR = r"tensor<\w++>"
_ONE_RESULT = re.compile(rf"(?:\(({_TENSOR}(?:, {_TENSOR})*+)\) -> |{_TENSOR}, )?({_TENSOR})\r?").fullmatch
# The pretty form of an op that has one result and no region, with no string, dictionary or comment in it.
_PLAIN = re.compile(
    r" = ((?:stablehlo|chlo)\.(?!reduce(?!_|\(\n\) applies))[\w\n .,=:()\[\]<>+-]*+)",
    re.ASCII,  # or else the rest of a name that _ROWS cut short would pass for a keyword
).fullmatch
_SHAPE_FREE = {"broadcast_in_dim", "compare", "convert", "dot_general", "reduce", "reshape", "transpose"}
"""The ops whose attributes take nothing from shapes but their result's `shape`."""
_new = tuple.__new__


class _Line(NamedTuple):
    key: object  # all but its values' names and its location
    operands: tuple[Value, ...]
    place: str


class LineReader(Reader):
    def __init__(self, text: str, file_name: str) -> None:
        super().__init__(text, file_name)
        self._rows = enumerate(itertools.chain.from_iterable(_batches_of_rows(self.lines)), 1)
        self._has_places = " loc(" in text
        self._seen: dict[object, Signature] = {}
        self._uniform: set[Signature] = set()  # scalar constants and their broadcasts, of which a block needs one each
        self._may_share_arrays = "sharding_group" not in text  # a group names one use of a value
        self._lowered: dict[tuple[str, DType], tuple[str, Mapping[str, Any]]] = {}

    def statements(self, block: Block) -> None:
        shared: dict[object, Value] = {}
        while True:
            line = None if self.pending else self._take_quick_lines(block, shared)
            number, count = self.line + 1, len(block.ops)
            parsed = self.statement()
            if parsed is None:
                return
            # What `line` took for a location must have been one, and one that it missed would be lost on repeats.
            if not line or self.line != number or self.pending or bool(line.place) != bool(parsed.place):
                continue
            op = block.ops[-1] if len(block.ops) == count + 1 else None
            if op and not op.regions and _is_all_of(op, line, parsed):
                self._remember(line.key, op.sig)
                if op.sig in self._uniform:
                    shared[op.sig, line.operands] = op.results[0]

    def _remember(self, key: object, sig: Signature) -> None:
        self._seen[key] = sig
        is_splat = sig.kind == "broadcast_in_dim" and not sig.operands[0].rank and self._may_share_arrays
        if is_splat or (sig.kind == "constant" and not sig.results[0].rank):
            self._uniform.add(sig)

    def _take_quick_lines(self, block: Block, shared: dict[object, Value]) -> _Line | None:
        """Append each line that needs no full parse. Returns the next, if it has the look of an op."""
        values, seen, uniform, ops = self.values, self._seen, self._uniform, block.ops
        file_name, has_places, place = self.file_name, self._has_places, ""
        number = parsed = self.line
        next_id = self.builder.next_id
        operands: tuple[Value, ...]
        key: object
        try:
            for number, (name, head, first, second, tail) in self._rows:
                if number <= parsed:
                    continue
                if not name or name in values:
                    return None
                if first:
                    if has_places:
                        tail, place = _split_place(tail)
                    x = values[first]
                    if "%" in tail:
                        pieces = _VALUES(tail)
                        operands = tuple([values[other] for other in (first, second, *pieces[1::2]) if other])
                        key = (head, tail := "\n".join(pieces[::2]), types_of(operands))
                    elif second:
                        operands = x, (y := values[second])
                        key = (head, tail, x.type, y.type)
                    else:
                        operands, key = (x,), (head, tail, x.type)
                else:
                    if has_places:
                        head, place = _split_place(head)
                    operands, key = (), head
                sig = seen.get(key)
                if sig is None:
                    sig = self._plain_signature(f"{head}\n{tail}" if first else head, operands)
                    if sig is None:
                        return _Line(key, operands, place)
                    self._remember(key, sig)
                next_id += 1
                is_numbered = head[0] == ":"
                is_shared = sig in uniform and not is_numbered
                if is_shared and (same := shared.get((sig, operands))):
                    values[name] = same
                    continue
                location = self.location_of(place, number) if place else _new(Location, (file_name, number, ""))
                op = Op(sig, operands, next_id - 1, location)
                ops.append(op)
                values[name] = op.results[0]
                if is_shared:
                    shared[sig, operands] = op.results[0]
                elif is_numbered:
                    values.update({f"{name}#{i}": x for i, x in enumerate(op.results)})
            number += 1
        except KeyError:  # a name that the line itself defines, or a mistake
            pass
        finally:
            self.line, self.builder.next_id = number - 1, next_id
        return None

    def _plain_signature(self, line: str, operands: tuple[Value, ...]) -> Signature | None:
        """For a correct line of the plainest kind. The full parser may read others, or knows better what is wrong."""
        text, _, declaration = line.rpartition(" : ")
        declared, types = _declared_types(declaration), types_of(operands)
        if not declared or (declared[0] or types) != types or (declared[1].rank and "dense<" in text):
            return None  # the last is mostly a scalar and its broadcast
        for tensor in types:
            if type(tensor) is not TensorType or not tensor.is_static:
                return None
        result = declared[1]
        try:
            kind, attrs = self._lowered.get((text, result.dtype)) or self._lower_plain(text, operands, result)
            if not kind:
                return None
            sig = signature(kind, types, {**attrs, "shape": result.shape} if "shape" in attrs else attrs)
        except (DTensorError, *MALFORMED):
            return None
        return sig if sig.results == (result,) else None

    def _lower_plain(self, text: str, operands: tuple[Value, ...], result: TensorType) -> tuple[str, Mapping[str, Any]]:
        """The kind and attributes of the one op that a line with this text comes to, or else no kind."""
        match = "sharding" not in text and _PLAIN(text)
        if not match:
            return "", {}
        s = self.spelling(match[1])
        s.operands, s.results = operands, (result,)
        attrs = own_attributes(s)
        lowered = ("", {}) if attrs is None else (s.kind, attrs)
        if not attrs or s.kind in _SHAPE_FREE:
            self._lowered[text, result.dtype] = lowered
        return lowered


def _batches_of_rows(lines: list[str]) -> Iterator[list[tuple[str, ...]]]:
    for start in range(0, len(lines), _BATCH):
        yield _ROWS("\n".join([*lines[start : start + _BATCH], ""]))


def _is_all_of(op: Op, line: _Line, parsed: Parsed) -> bool:
    """Whether the statement came to just this op, on the values that the line names."""
    return (*op.operands,) == (*parsed.operands,) == line.operands and op.results == (*parsed.results,)


def _split_place(text: str) -> tuple[str, str]:
    before, found, place = text.rpartition(" loc(")
    return (before, place) if found and place.endswith((")", ")\r")) and "%" not in place else (text, "")


@functools.lru_cache(1 << 12)
def _declared_types(text: str) -> tuple[Types, TensorType] | None:
    """The operands' types if the text has them, and the result's; or None if there is not just one plain result."""
    match = _ONE_RESULT(text)
    if match is None:
        return None
    try:
        return tuple(map(tensor_type, match[1].split(", "))) if match[1] else (), tensor_type(match[2])
    except DTensorError:  # it may stand in a comment
        return None
