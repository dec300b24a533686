"""A program's collectives, with names, and with the same one in every layer grouped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from dtensor.ir.ops import Move, Op, Value
from dtensor.passes.expansion.accounting import Collective

if TYPE_CHECKING:
    from dtensor.program import Program

KINDS = ("all_gather", "all_reduce", "all_to_all", "collective_permute", "reduce_scatter", "send")


def named_collectives(program: Program) -> dict[str, Collective]:
    """By kind and the id of the op served: all_gather_12, and all_gather_12.2 for a second there."""
    seen: Counter[str] = Counter()
    named = {}
    for collective in program.collectives:
        name = collective.op.name
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}.{seen[name]}"] = collective
    return named


def grouped(collectives: Mapping[str, Collective]) -> list[list[str]]:
    """The names of collectives that do the same to tensors of one type, dearest group first.

    Collectives in one group share a source line too, unless each has its own, as in text without locations.
    """
    alike: dict[object, dict[object, list[str]]] = {}
    for name, collective in collectives.items():
        origin = collective.op.origin
        purpose = (origin.source, origin.target) if isinstance(origin, Move) else origin and origin.sig
        line = collective.source and collective.source[:2]
        alike.setdefault((collective.op.sig, purpose), {}).setdefault(line, []).append(name)
    groups = []
    for by_line in alike.values():
        lone = [names[0] for names in by_line.values() if len(names) == 1]
        groups += [names for names in (*(names for names in by_line.values() if len(names) > 1), lone) if names]
    return sorted(groups, key=lambda names: -sent(collectives[name] for name in names))


def sent(collectives: Iterable[Collective]) -> float:
    return sum(collective.wire_bytes for collective in collectives)


def served(step: Op) -> Op | None:
    """The graph's op that an op of the program works for."""
    origin = step.origin
    return (origin.user or origin.value.op) if isinstance(origin, Move) else origin


def purpose(step: Op) -> str:
    origin = step.origin
    if not isinstance(origin, Move):
        return f"inside {origin}"
    more = len(joined.operands) - 1 if (joined := _joined(step)) else 0
    return f"{value_name(origin.value)} {origin.source} -> {origin.target}{f' and {more} more' if more else ''}"


def value_name(x: Value) -> str:
    return x.name or "a region's argument"


def carried(program: Program, step: Op) -> list[Op | Move]:
    """All that a collective serves: its origin, or in a bucket of all-reduces each member's."""
    pieces: dict[Value, Op] = {}
    for op in program.body.walk() if _joined(step) else ():
        if op.kind == "slice" and op.operands[0] is step.results[0]:
            pieces[op.results[0]] = op
        elif op.kind == "reshape" and op.operands[0] in pieces:
            pieces[op.operands[0]] = op
    return [op.origin for op in pieces.values() or [step] if op.origin]


def _joined(step: Op) -> Op | None:
    """The op that fills the bucket, if `step` sends one."""
    feeder = step.operands[0].op if step.kind == "all_reduce" else None
    return feeder if feeder and feeder.kind == "concatenate" and feeder.origin is step.origin else None
