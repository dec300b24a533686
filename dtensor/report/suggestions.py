"""Finds annotations that remove a collective, and proves each by trying it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dtensor.ir.ops import Location, Move, Op
from dtensor.passes.expansion.accounting import Cost
from dtensor.passes.planning.flow import Node
from dtensor.program import Program
from dtensor.report.origins import Origins, annotation_of, axes_of, fixes, node_name
from dtensor.report.text import change, line_of
from dtensor.report.traffic import carried
from dtensor.report.trials import Outcome, Trials
from layouts import ANY, Layout

MAX_SUSPECTS = 5
MAX_SEARCHED_NODES = 300


class Suggestion(NamedTuple):
    """`graph.annotate(name, layout)` changes the cost per device by `change`.

    A trial on part of a graph cannot see the peak, and gives the change in the value's own `shard_bytes`.
    With a `constraint`, the relayout at that place in the source has to be edited instead.
    """

    name: str
    layout: Layout
    change: Cost
    shard_bytes: int = 0
    constraint: Location | str | None = None

    def __str__(self) -> str:
        flops, peak = self.change.flops, self.change.peak_bytes
        effects = [f"sent {change(self.change.wire_bytes)}"]
        effects += [f"work {change(flops, 'FLOP')}"] * bool(flops) + [f"peak {change(peak)}"] * bool(peak)
        effects += [f"its shard {change(self.shard_bytes)}"] * bool(self.shard_bytes)
        place = line_of(self.constraint) if isinstance(self.constraint, Location) else self.constraint
        return f"{f'the relayout at {place}' if place else self.name} = {self.layout}: {', '.join(effects)}"


def suggestion(trials: Trials, node: Node, outcome: Outcome, pattern: str | None = None) -> Suggestion:
    name = pattern or node_name(trials.plan, node)
    constraint = (node.op.location or name) if node.op and trials.is_constraint(node) else None
    whole, choice = (node.results or node.operands)[0].type, trials.plan.choices[node]
    growth = outcome.layout.local_type(whole).nbytes - (choice.results or choice.operands)[0].local_type(whole).nbytes
    return Suggestion(name, outcome.layout, outcome.change, growth if trials.excerpt else 0, constraint)


def removals(origins: Origins, step: Op, ends: Sequence[Node]) -> tuple[list[Suggestion], Trials]:
    """The annotations that remove the collective `step` and send less in all, best first.

    `ends` are the nodes on either side of it. Each annotation near them is opened, to see what the planner
    would choose in its place.
    """
    suspects, paths = _suspects(origins, ends)
    trials, key = Trials(origins, [*ends, *paths]), _key(step, step.origin)
    if key not in _keys(trials.baseline, step.kind):
        return [], trials

    def proposals() -> Iterator[tuple[Node, Layout]]:
        for node in suspects:
            given = annotation_of(node)
            opened = trials.run(node, Layout([ANY] * given.rank, given.mesh)) if given else None
            if opened and opened.layout is not given:
                yield node, opened.layout
        if isinstance(move := step.origin, Move) and not move.target.partial:
            maker = origins.makers[move.value]
            if not maker.operands or annotation_of(maker):
                yield maker, move.target

    found = []
    for node, layout in dict.fromkeys(proposals()):
        outcome = trials.run(node, layout)
        if outcome and outcome.change.wire_bytes < 0 and key not in _keys(outcome.program, step.kind):
            found.append(suggestion(trials, node, outcome))
            everywhere = (pattern := trials.siblings(node)) and trials.run(node, layout, pattern)
            if everywhere and everywhere.change.wire_bytes < outcome.change.wire_bytes:  # noqa: SIM102
                if key not in _keys(everywhere.program, step.kind):
                    found[-1] = suggestion(trials, node, everywhere, pattern)
    return sorted(found, key=lambda each: (each.change.flops > 0, each.change.wire_bytes)), trials


def _suspects(origins: Origins, ends: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The annotations that the ends' axes come from, then those that lie nearest; and the nodes on the way."""
    near = itertools.islice(origins.walk(ends, None), MAX_SEARCHED_NODES)
    nearest = [step.path() for step in itertools.islice((s for s in near if fixes(s.node, None)), MAX_SUSPECTS)]
    layouts = ((node, x) for node in ends for side in origins.plan.choices[node][:2] for x in side)
    axes = dict.fromkeys((node, axis) for node, layout in layouts for axis in axes_of(layout) if axis)
    paths = {path[-1].node: path for path in (*nearest[:2], *(origins.trace(*pair) for pair in axes), *nearest) if path}
    kept = list(paths)[:MAX_SUSPECTS]
    return kept, [step.node for node in kept for step in paths[node][-MAX_SEARCHED_NODES // 10 :]]


def _key(step: Op, origin: Op | Move | None) -> tuple[str, str]:
    """What tells a collective from the others, in two plans of one graph."""
    name = origin.value.name if isinstance(origin, Move) else str(origin)
    return step.kind, "" if name.startswith("#") else name


def _keys(program: Program, kind: str) -> set[tuple[str, str]]:
    return {_key(c.op, origin) for c in program.collectives if c.kind == kind for origin in carried(program, c.op)}
