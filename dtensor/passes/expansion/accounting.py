"""What a program costs one device: bytes on the wire, FLOPs and memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from dtensor.ir.ops import Block, Location, Op, Value, inputs_of
from expanders.core.signature import Signature


class Cost(NamedTuple):
    """Per device. A loop counts its known trips, or else one; a branch counts as the dearest of its siblings."""

    wire_bytes: int
    flops: int
    peak_bytes: int


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    wire_bytes: float  # over all `count` times that it runs
    source: Location | None
    count: int  # type: ignore[assignment]
    op: Op


def executed(block: Block, times: int = 1) -> Iterator[tuple[Op, int]]:
    """Each op that counts towards the cost, and how often it runs."""
    for op in block.ops:
        if not op.regions:
            yield op, times
        elif op.kind == "case":
            yield from max((list(executed(region, times)) for region in op.regions), key=totals)
        else:
            for region in op.regions:
                yield from executed(region, times * op.attrs.get("trip_count", 1))


def totals(ops: list[tuple[Op, int]]) -> tuple[float, float]:
    """Wire bytes and FLOPs."""
    counts: dict[Signature, int] = {}
    for op, times in ops:
        counts[op.sig] = counts.get(op.sig, 0) + times
    wire = sum(sig.expander.wire_bytes(sig) * times for sig, times in counts.items())
    return wire, sum(sig.expander.flops(sig) * times for sig, times in counts.items() if sig.expander.flops)


def collectives(block: Block) -> list[Collective]:
    sent = functools.cache(lambda sig: sig.expander.wire_bytes(sig))
    return [
        Collective(op.kind, tuple(map(str, op.attrs["axes"])), sent(op.sig) * times, op.location, times, op)
        for op, times in executed(block)
        if sent(op.sig)
    ]


def cost_of(block: Block) -> Cost:
    wire, flops = totals(list(executed(block)))
    return Cost(round(wire), round(flops), peak_bytes(block))


_ALIASES = ("relayout", "after", "receive", "read_variable", "reshape", "transpose", "broadcast_in_dim")


def written_bytes(sig: Signature) -> int:
    """The bytes of new buffers that a local op fills."""
    return 0 if sig.kind in _ALIASES or not sig.operands else sum([t.nbytes for t in sig.results])


def buffer_owners(block: Block) -> dict[Value, Value]:
    """For the result of each op that only relabels its operand, the value whose buffer it shares."""
    owners: dict[Value, Value] = {}
    for op in block.ops:
        if op.sig.kind in _ALIASES:
            owners[op.results[0]] = owners.get(op.operands[0], op.operands[0])
    return owners


def lifetimes(block: Block) -> dict[Value, tuple[int, int]]:
    """For each buffer that `block` makes, the positions of the first and last op that need it."""
    owners = buffer_owners(block)
    last = {owners.get(x, x): i for i, op in enumerate(block.ops) for x in inputs_of(op)}
    last.update((owners.get(x, x), len(block.ops) - 1) for x in block.results)
    return {x: (i, last.get(x, i)) for i, op in enumerate(block.ops) for x in op.results if x not in owners}


def memory_profile(block: Block) -> list[int]:
    """The bytes that are live during each op, the block's arguments included."""
    changes = [0] * (len(block.ops) + 1)
    for x, (first, last) in lifetimes(block).items():
        changes[first] += x.type.nbytes
        changes[last + 1] -= x.type.nbytes
    live, profile = _argument_bytes(block), []
    for op, change in zip(block.ops, changes, strict=False):
        live += change
        # A region's arguments are the op's own operands or results, which are counted already.
        profile.append(live + max([peak_bytes(r) - _argument_bytes(r) for r in op.regions]) if op.regions else live)
    return profile


def peak_bytes(block: Block) -> int:
    return max(memory_profile(block), default=_argument_bytes(block))


def _argument_bytes(block: Block) -> int:
    return sum(x.type.nbytes for x in block.args)
