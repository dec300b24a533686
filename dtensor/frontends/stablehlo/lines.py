"""Reads statements that fill one line, as nearly all do, with as little parsing as it can.

A line is its values and the text around them. That text is remembered with the Signature that it gave, so a line
that differs from an earlier one only in its values costs one regular expression and one look-up. A line that
differs in its types too is not parsed, and mostly not lowered either. Equal scalar constants of a block become one op,
and so do their broadcasts.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dtensor.frontends.stablehlo.literals import tensor_type
from dtensor.frontends.stablehlo.lowering import lower, require_types
from dtensor.frontends.stablehlo.reader import Parsed, Reader
from dtensor.frontends.stablehlo.statement import Statement
from dtensor.frontends.stablehlo.tokens import VALUE, Attributes
from dtensor.ir.ops import Block, Location, Op, Value
from dtensor.limits import MAX_OPS
from expanders.core.emitter import type_of
from expanders.core.signature import Signature, Types, signature
from layouts import DTensorError, TensorType
from layouts.types import DYNAMIC

_LINE = re.compile(
    rf"[ \t]*+(%[\w$.-]++)(:[0-9]++|) = ([^%]*+)(?:({VALUE})(?:(?:,| init:) ({VALUE})|)(.*+)|)", re.ASCII
).fullmatch
_VALUES = re.compile(f"({VALUE})").split
_TENSOR = r"tensor<\w++>"
_ONE_RESULT = re.compile(rf"(?:\(({_TENSOR}(?:, {_TENSOR})*+)\) -> |{_TENSOR}, )?({_TENSOR})\r?").fullmatch
# The pretty form of an op that has no region and no tuple, with no string, dictionary or comment in it.
_PLAIN = re.compile(
    r"(?:(?:stablehlo|chlo)\.(?!while|return|tuple|get_tuple|reduce\((?!\n\) applies))|call )[\w\n .,=:@()\[\]<>+-]*+",
    re.ASCII,  # or else the rest of a name that _LINE cut short would pass for a keyword
).fullmatch
_new = tuple.__new__


_Declared = tuple[Types | None, tuple[TensorType]]
_SHAPE_FREE = ("broadcast_in_dim", "dot_general", "reduce", "reshape", "transpose")
"""With the elementwise ones, the ops whose lowering takes nothing from shapes but a `shape` attribute."""


class _Line(NamedTuple):
    key: object  # all but its values' names and its location
    text: str  # the same less its types, with a newline, which no line holds, for each group of operands
    declared: _Declared | None
    name: str
    operands: tuple[Value, ...]
    place: str


class LineReader(Reader):
    def __init__(self, text: str, file_name: str) -> None:
        super().__init__(text, file_name)
        self._has_places = " loc(" in text
        self._seen: dict[object, Signature] = {}
        self._uniform: set[Signature] = set()  # scalar constants and their broadcasts, of which a block needs one each
        self._may_share_arrays = "sharding_group" not in text  # a group names one use of a value
        self._models: dict[str, Signature] = {}
        self._spelled: dict[str, tuple[str, str, Attributes, Sequence[Any]]] = {}

    def statements(self, block: Block) -> None:
        shared: dict[object, Value] = {}
        while True:
            line = None if self.pending else self._repeat(block, shared)
            number, count = self.line + 1, len(block.ops)
            parsed = (line and self._plain(line)) or self.statement()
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

    def _repeat(self, block: Block, shared: dict[object, Value]) -> _Line | None:
        """Append each line that repeats an earlier one. Returns the next, if it has the look of an op."""
        lines, values, seen, uniform, builder = self.lines, self.values, self._seen, self._uniform, self.builder
        append, file_name, has_places, place = block.ops.append, self.file_name, self._has_places, ""
        number, next_id = self.line, builder.next_id
        stop = min(len(lines), number + MAX_OPS - next_id)
        operands: tuple[Value, ...]
        key: object
        try:
            while number < stop and (match := _LINE(lines[number])):
                name, count, head, first, second, tail = match.groups()
                if name in values:
                    return None
                if first:
                    if has_places:
                        tail, place = _split_place(tail)
                    x = values[first]
                    if "%" in tail:
                        pieces = _VALUES(tail)
                        operands = tuple([values[other] for other in (first, second, *pieces[1::2]) if other])
                        key = (count, head, tail := "\n".join(pieces[::2]), *map(type_of, operands))
                    elif second:
                        operands = x, (y := values[second])
                        key = (count, head, tail, x.type, y.type)
                    else:
                        operands, key = (x,), (count, head, tail, x.type)
                else:
                    if has_places:
                        head, place = _split_place(head)
                    operands, key = (), count + head
                sig = seen.get(key)
                if sig is None:
                    text, _, types = (f"{head}\n{tail}" if first else head).rpartition(" : ")
                    declared = None if count else _declared_types(types)
                    if declared and text in self._models:
                        sig = _reshaped(self._models[text], operands, *declared)
                    if sig is None:
                        return _Line(key, text, declared, name, operands, place)
                    self._remember(key, sig)
                number += 1
                next_id += 1
                if sig in uniform and not count and (sig, operands) in shared:
                    values[name] = shared[sig, operands]
                    continue
                location = self.location_of(place, number) if place else _new(Location, (file_name, number, ""))
                op = Op(sig, operands, next_id - 1, location)
                append(op)
                values[name] = op.results[0]
                if count:
                    values.update({f"{name}#{i}": x for i, x in enumerate(op.results)})
                elif sig in uniform:
                    shared[sig, operands] = op.results[0]
        except KeyError:  # a name that the line itself defines, or a mistake
            pass
        finally:
            self.line, builder.next_id = number, next_id
        return None

    def _plain(self, line: _Line) -> Parsed | None:
        """Lower a line of the plainest kind, which needs no parse of its operands and types."""
        number = self.line
        try:
            return self._lower_plain(line)
        except DTensorError:  # the full parser may read it after all, and else knows better what is wrong and where
            self.line, self.pending = number, []
            return None

    def _lower_plain(self, line: _Line) -> Parsed | None:
        text, declared, spelled = line.text, line.declared, self._spelled.get(line.text)
        if not declared or not (spelled or _PLAIN(text)):
            return None
        operand_types = tuple(map(type_of, line.operands))
        if tuple in map(type, operand_types):
            return None
        self.line += 1
        if declared[0] is not None and declared[0] != operand_types:
            require_types(operand_types, declared[0], "the operands are")
        if spelled is None:
            spelled = self._spelled[text] = self.spelling(text)
        name, kind, attrs, words = spelled
        builder, count = self.builder, len(self.builder.block.ops)
        builder.location = self.location_of(line.place, self.line)
        results = lower(builder, Statement(name, kind, line.operands, declared[1], attrs, words, (), self.meshes))
        self.values[line.name] = results[0]
        self.note_ops(count, self.line)
        op = results[0].op
        is_direct = op and op.sig.kind == kind and op.operands == line.operands
        if op and is_direct and (op.sig.expander.is_elementwise or kind in _SHAPE_FREE):
            self._models[text] = op.sig
        return Parsed(line.operands, results, line.place)


def _is_all_of(op: Op, line: _Line, parsed: Parsed) -> bool:
    """Whether the statement came to just this op, on the values that the line names."""
    return (*op.operands,) == (*parsed.operands,) == line.operands and op.results == (*parsed.results,)


def _reshaped(
    model: Signature, operands: Sequence[Value], declared: Types | None, results: tuple[TensorType]
) -> Signature | None:
    """The signature of a line that differs from the model's only in its static shapes, if it is a correct one."""
    types, attrs = tuple(map(type_of, operands)), model.attrs
    if len(types) != len(model.operands) or (declared and declared != types):
        return None
    for new, old in zip(types + results, model.operands + model.results):  # noqa: B905
        if not isinstance(new, TensorType) or new.dtype is not old.dtype or DYNAMIC in new.shape:
            return None
    try:
        sig = signature(model.expander, types, {**attrs, "shape": results[0].shape} if "shape" in attrs else attrs)
    except DTensorError:
        return None
    return sig if sig.results == results else None


def _split_place(text: str) -> tuple[str, str]:
    before, found, place = text.rpartition(" loc(")
    return (before, place) if found and place.endswith((")", ")\r")) and "%" not in place else (text, "")


@functools.lru_cache(1 << 12)
def _declared_types(text: str) -> _Declared | None:
    """The operands' types if the text has them, and the result's; or None if there is not just one plain result."""
    match = _ONE_RESULT(text)
    if match is None:
        return None
    try:
        return tuple(map(tensor_type, match[1].split(", "))) if match[1] else None, (tensor_type(match[2]),)
    except DTensorError:  # it may stand in a comment
        return None
