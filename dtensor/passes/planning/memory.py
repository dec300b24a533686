"""Fits a plan under a memory limit.

Peak memory is not additive, so it is measured on the program. First gathered copies are dropped and gathered
again. If that is not enough, what is live at the peak gets a price per byte, which rises until the plan fits.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator

import numpy as np

from dtensor.ir.ops import Block, Move, Op, Value, inputs_of
from dtensor.passes.expansion.accounting import buffer_owners, lifetimes, memory_profile
from dtensor.passes.expansion.expand import expand
from dtensor.passes.planning.settle import Problem
from dtensor.plan import Plan
from dtensor.program import Program
from layouts import DTensorError

RENTS = (1 / 64, 1 / 8, 1, 8, 128, 4096, 2**20)  # what a byte held at the peak costs, in bytes sent
MAX_NODES_FOR_EVERY_RENT = 2000


def leanest(plan: Plan, problem: Problem, limit: int, progress: Callable[[str], None] = lambda step: None) -> Program:
    """The cheapest variant of `plan` that needs at most `limit` bytes per device, or else the one that needs least."""
    smallest = program = _gather_again(expand(plan), limit)
    held: set[Value] = set()
    for rent in RENTS if len(plan.choices) <= MAX_NODES_FOR_EVERY_RENT else RENTS[1::2]:
        if program.cost.peak_bytes <= limit:
            break
        progress(f"fitting {program.cost.peak_bytes:,} bytes into {limit:,}")
        held.update(x for x, _ in _live_at_peak(program))
        choices = problem.solve(held, rent * plan.model.per_byte)
        if choices != program.plan.choices:
            program = _gather_again(expand(plan.with_choices(choices)), limit)
            smallest = min(smallest, program, key=lambda p: p.cost.peak_bytes)
    return smallest


def _gather_again(program: Program, limit: int) -> Program:
    """Drop the largest copies that lie idle at the peak, until it fits or none is left."""
    if program.cost.peak_bytes <= limit or not program.body.ops:
        return program
    ops, plan = program.body.ops, program.plan
    profile, owners = np.array(memory_profile(program.body)), buffer_owners(program.body)
    uses: dict[Value, list[int]] = {
        x: [i]
        for i, op in enumerate(ops)
        if op.kind == "all_gather" and isinstance(op.origin, Move)
        for x in op.results
    }
    for i, op in enumerate(ops):
        for x in inputs_of(op):
            if (buffer := owners.get(x, x)) in uses:
                uses[buffer].append(i)
    copies = sorted(uses, key=lambda x: -x.type.nbytes)
    drops: dict[Op, set[Value]] = {}
    while profile[peak := int(profile.argmax())] > limit:
        for x in copies:
            after = bisect.bisect_left(uses[x], peak)
            if 0 < after < len(uses[x]) and (uses[x][after] > peak or ops[peak].kind == "while"):
                break
        else:
            break
        copies.remove(x)
        start, stop = uses[x][after - 1] + 1, uses[x][after]
        profile[start : stop + bool(ops[stop].regions)] -= x.type.nbytes
        assert x.op and isinstance(x.op.origin, Move)
        if site := _site(ops[stop]):
            drops.setdefault(site, set()).add(x.op.origin.value)
    if not drops:
        return program
    leaner = expand(plan.with_choices(plan.choices, drops))
    return leaner if leaner.cost.peak_bytes < program.cost.peak_bytes else program


def _site(op: Op) -> Op | None:
    """The graph's op that a local op serves."""
    return op.origin.user if isinstance(op.origin, Move) else op.origin


def _peak_buffers(block: Block) -> Iterator[Value]:
    if profile := memory_profile(block):
        peak = profile.index(max(profile))
        yield from (x for x, (first, last) in lifetimes(block).items() if first <= peak <= last)
        for region in block.ops[peak].regions:
            yield from _peak_buffers(region)


def _live_at_peak(program: Program) -> Iterator[tuple[Value, int]]:
    """The graph's values that take up memory at the peak, and the bytes of each of their buffers."""
    yield from ((x, shard.type.nbytes) for x, shard in zip(program.graph.inputs, program.body.args, strict=True))
    for buffer in _peak_buffers(program.body):
        origin = buffer.op.origin if buffer.op else None
        if isinstance(origin, Move):
            yield origin.value, buffer.type.nbytes
        elif origin and buffer.op and origin.results:
            yield origin.results[min(buffer.op.results.index(buffer), len(origin.results) - 1)], buffer.type.nbytes


def require_fit(program: Program, limit: int) -> Program:
    if program.cost.peak_bytes <= limit:
        return program
    layouts = program.plan.value_layouts
    largest = sorted(_live_at_peak(program), key=lambda entry: -entry[1])[:5]
    listed = "; ".join(
        f"{x.name} {x.type} in {layouts[x]}, {nbytes:,} bytes{f' ({x.op.location})' if x.op and x.op.location else ''}"
        for x, nbytes in largest
    )
    raise DTensorError(
        f"the leanest plan needs {program.cost.peak_bytes:,} bytes per device, over the limit of {limit:,}. "
        f"The largest tensors at its peak: {listed}",
        "Shard these over more axes, use more devices, or raise the limit.",
    )
