"""Reads statements that fill one line, as nearly all do, with as little parsing as it can.

A line is its values and the text around them. That text is remembered with the Signature that it gave, so a line
that differs from an earlier one only in its values costs one regular expression and one look-up. Equal scalar
constants of a block become one op, and so do their broadcasts.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from dtensor.frontends.stablehlo.plain import PlainLines
from dtensor.frontends.stablehlo.reader import Parsed, Reader
from dtensor.frontends.stablehlo.tokens import VALUE
from dtensor.ir.ops import Block, Location, Op, Value, new_op
from expanders.core.emitter import types_of
from expanders.core.signature import Signature

# A result's name, the text up to the first operand, one or two operands, and the rest. All are empty for other lines.
# Characters are listed because such sets are matched twice as fast as \w or a negated one.
_USE = "%[0-9A-Za-z_$.#-]++"
_ROWS = re.compile(
    rf"""(?: [ \t]*+ (%[0-9A-Za-z_$.-]++) ((?::[0-9]++|)\ =\ [\t\r -$&-~]*+)
             (?:({_USE}) (?:(?:,|\ init:)\ ({_USE})|) (.*+)|)
         \n | .*+\n )""",
    re.VERBOSE,
).findall
_BATCH = 128  # lines; their rows then fit in memory that is used again
_VALUES = re.compile(f"({VALUE})").split
_new = tuple.__new__


class _Line(NamedTuple):
    key: object  # all but its values' names and its location
    operands: tuple[Value, ...]
    place: str
    is_numbered: bool  # as in %0:2


class LineReader(Reader):
    def __init__(self, text: str, file_name: str) -> None:
        super().__init__(text, file_name)
        self._rows = enumerate(itertools.chain.from_iterable(_batches_of_rows(self.lines)), 1)
        self._seen: dict[object, Signature] = {}
        self._uniform: set[Signature] = set()  # scalar constants and their broadcasts, of which a block needs one each
        self._may_share_arrays = "sharding_group" not in text  # a group names one use of a value
        self._plain = PlainLines(self.meshes)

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
                self._remember(line.key, op.sig, number)
                if op.sig in self._uniform:
                    shared[op.sig, line.operands] = op.results[0]

    def _remember(self, key: object, sig: Signature, number: int) -> None:
        self._seen[key] = sig
        if sig.kind == "call":
            self.calls.setdefault(sig, f"{self.file_name}:{number}")
        is_splat = sig.kind == "broadcast_in_dim" and not sig.operands[0].rank and self._may_share_arrays
        if is_splat or (sig.kind == "constant" and not sig.results[0].rank):
            self._uniform.add(sig)

    def _take_quick_lines(self, block: Block, shared: dict[object, Value]) -> _Line | None:
        """Append each line that needs no full parse. Returns the next, if it has the look of an op."""
        values, seen, uniform, ops = self.values, self._seen, self._uniform, block.ops
        file_name, has_places, place = self.file_name, bool(self.locations), ""  # true from the first line that has one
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
                    sig = self._plain.signature(f"{head}\n{tail}" if first else head, operands)
                    if sig is None:
                        return _Line(key, operands, place, head[0] == ":")
                    self._remember(key, sig, number)
                if sig in uniform and (same := shared.get((sig, operands))):
                    values[name] = same
                else:
                    location = self.location_of(place, number) if place else _new(Location, (file_name, number, ""))
                    ops.append(op := new_op(sig, operands, next_id, location))
                    values[name] = op.results[0]
                    if sig in uniform:
                        shared[sig, operands] = op.results[0]
                    elif len(op.results) > 1:
                        values.update({f"{name}#{i}": x for i, x in enumerate(op.results)})
                next_id += 1
            number += 1
        except KeyError:  # a name that the line itself defines, or a mistake
            pass
        finally:
            self.line, self.builder.next_id = number - 1, next_id
        return None


def _batches_of_rows(lines: list[str]) -> Iterator[list[tuple[str, ...]]]:
    for start in range(0, len(lines), _BATCH):
        yield _ROWS("\n".join([*lines[start : start + _BATCH], ""]))


def _is_all_of(op: Op, line: _Line, parsed: Parsed) -> bool:
    """Whether the statement came to just this op, on the values that the line names."""
    if line.is_numbered != (len(op.results) > 1):
        return False
    return (*op.operands,) == (*parsed.operands,) == line.operands and op.results == (*parsed.results,)


def _split_place(text: str) -> tuple[str, str]:
    before, found, place = text.rpartition(" loc(")
    return (before, place) if found and place.endswith((")", ")\r")) and "%" not in place else (text, "")
