"""Why a value has its layout, and why a collective is there."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dtensor.ir.ops import Move, Value
from dtensor.ir.printer import one_line
from dtensor.passes.expansion.accounting import Collective
from dtensor.passes.planning.flow import Node
from dtensor.passes.speed import gc_paused
from dtensor.report.find import location_test
from dtensor.report.origins import WHOLE, Origins, Step, annotation_of, axes_of, node_name, output_index, site_of
from dtensor.report.suggestions import Suggestion, removals, suggestion
from dtensor.report.text import amount, counted, line_of, section, table
from dtensor.report.traffic import KINDS, carried, grouped, named_collectives, sent, value_name
from dtensor.report.trials import Trials
from expanders.relayout import relayout_traffic
from layouts import DTensorError, Layout

if TYPE_CHECKING:
    from dtensor.plan import Plan

MAX_CHAIN = 8
MAX_LISTED = 5
MAX_ALTERNATIVES = 3
_COLLECTIVE = re.compile(rf"({'|'.join(KINDS)})(_[0-9.]+)?")


class Explanation(str):
    """The answer as text. `suggestions` are the annotations that were tried and shown, best first."""

    suggestions: list[Suggestion]

    def __new__(cls, lines: Iterable[str], suggestions: Sequence[Suggestion] = ()) -> Explanation:
        self = super().__new__(cls, "\n".join(map(one_line, lines)))
        self.suggestions = list(suggestions)
        return self

    def __repr__(self) -> str:
        return str(self)


def explain(plan: Plan, subject: str | Collective) -> Explanation:
    with gc_paused():
        if isinstance(subject, Collective):
            return _why_collective(plan, _name_of(plan, subject))
        if isinstance(subject, str) and _means_collective(plan, subject):
            return _why_collective(plan, subject)
        found = plan.find(subject)
        name = max(reversed(found), key=lambda name: found[name].type.nbytes) if len(found) > 1 else next(iter(found))
        lines, suggestions = _why_value(plan, name, found[name])
        if others := [other for other in found if other != name]:
            lines += ["", f"{subject} also matches {_listed(others)}."]
        if name != subject and (caused := _caused_at(plan, subject)):
            lines += [f"It causes {_listed(list(caused))}, for {amount(sent(caused.values()))} in all."]
        return Explanation(lines, suggestions)


def _means_collective(plan: Plan, name: str) -> bool:
    """A send is an op of the graph too, and a user may name a value as a collective is named."""
    return bool(_COLLECTIVE.fullmatch(name)) and not any(x.name == name for x in plan.made)


def _listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + rest


def _caused_at(plan: Plan, pattern: str) -> dict[str, Collective]:
    matches = location_test(pattern)
    return {name: c for name, c in named_collectives(plan.program).items() if c.source and matches(c.source)}


def _name_of(plan: Plan, collective: Collective) -> str:
    """It may come from another expansion of the same plan."""
    for name, own in named_collectives(plan.program).items():
        if (own.op.sig, own.op.origin) == (collective.op.sig, collective.op.origin):
            return name
    raise DTensorError(f"the {collective.kind} is not one of this plan's", "Ask the program that it came from.")


def _why_value(plan: Plan, name: str, x: Value) -> tuple[list[str], list[Suggestion]]:
    origins, layout = plan.origins, plan.layout(name) if name in plan.layouts else plan.made.get(x)
    layout = layout or plan.layout(name)
    index = int(name[3:]) if re.fullmatch(r"out[0-9]+", name) else None
    made_at = f", made at {line_of(x.op.location)}" if x.op and x.op.location else ""
    lines = [f"{name} ({x.type}{made_at}) is {layout} on {layout.mesh or 'one device'}."]
    if index is not None:
        node = next(node for node in origins.users(x) if output_index(plan, node) == index)
    elif x in origins.makers:
        node = origins.makers[x]
    elif users := origins.users(x):
        lines.append(f"It is cheap, so each use makes its own, with no traffic. The first is {_place(plan, users[0])}.")
        return lines + _chains(origins, users[0], layout), []
    else:
        return [*lines, "It is annotated so, and no result needs it."], []
    if node.op and not node.sig.expander.has_rule(node.sig):
        return [*lines, f"{node.sig.kind} has no sharding rule here, so it runs replicated."], []
    lines += _chains(origins, node, layout)
    lost = [use for use in origins.uses(x) if use.layout is not layout] if index is None else []
    rows = [(use.layout, f"by {_place(plan, use.user)}", _price(x, layout, use.layout)) for use in lost]
    lines += section("Other layouts were asked for, and get a copy:", rows, MAX_LISTED)
    if index is not None and plan.made.get(x, layout) is not layout:
        lines += ["", f"It is made as {value_name(x)} in {plan.made[x]}, {_price(x, plan.made[x], layout)}."]
    others = _other_layouts(plan, node, x, layout, [use.layout for use in lost])
    trials = Trials(origins, [node])
    tried = [suggestion(trials, node, outcome) for other in others if (outcome := trials.run(node, other))]
    tried.sort(key=lambda each: (each.change.flops > 0, each.change.wire_bytes))
    return lines + section(f"Other layouts, {trials.method}:", [(each,) for each in tried]), tried


def _other_layouts(plan: Plan, node: Node, x: Value, own: Layout, asked: list[Layout]) -> list[Layout]:
    """Those that users asked for, those that the planner weighed, and `own` with an axis dropped."""
    position = list(node.results).index(x) if x in node.results else 0
    weighed = [(s.results or s.operands)[position] for s in plan.candidates[node].strategies]
    coarser = [own.with_dim(d, axes[:-1]) for d, axes in enumerate(own.dims) if axes]
    others = [*asked, *sorted(weighed, key=lambda layout: -layout.shards), *coarser]
    return [layout for layout in dict.fromkeys(x.reduced() for x in others) if layout is not own][:MAX_ALTERNATIVES]


def _price(x: Value, source: Layout, target: Layout) -> str:
    if source.mesh is not target.mesh:
        return "on another mesh"
    nbytes = sum(nbytes for _, nbytes in relayout_traffic(x.type, source, target))
    return f"a move of up to {amount(nbytes)}" if nbytes else "a move with no traffic"


def _place(plan: Plan, node: Node) -> str:
    site = site_of(node)
    return node_name(plan, node) + (f" at {line_of(site.location)}" if site and site.location else "")


def _chains(origins: Origins, node: Node, layout: Layout, axes: Sequence[str] = ()) -> list[str]:
    """Where each axis of `layout`, which `node` takes or gives, comes from. Axes with one path are told together."""
    plan, lines = origins.plan, []
    if not layout.rank and not layout.partial:
        return ["A scalar has no dimension to split."]
    paths: dict[tuple[Node, ...], tuple[list[Step], list[str]]] = {}
    for axis in axes or axes_of(layout):
        path = origins.trace(node, axis)
        paths.setdefault(tuple(step.node for step in path), (path, []))[1].append(axis)
    for path, names in paths.values():
        subject = "Being replicated" if names == [WHOLE] else f"The split over {' and '.join(names)}"
        if not path:
            count = len(plan.candidates[node].strategies)
            choice = f"it is the cheapest of {count} ways to run {node_name(plan, node)}"
            lines.append(f"{subject} follows no annotation: {choice if count > 1 else 'no other layout could win'}.")
        elif len(path) == 1:
            lines.append(f"{subject} is fixed by {_annotation(plan, node)}.")
        else:
            lines += [f"{subject} comes from {_annotation(plan, path[-1].node)}:", *table(_chain_rows(plan, path))]
    return lines


def _annotation(plan: Plan, node: Node) -> str:
    name = node_name(plan, node)
    if name in plan.graph.annotations or not (site := site_of(node)):
        return f"the annotation {name} = {annotation_of(node)}"
    return f"the relayout to {annotation_of(node)} at {line_of(site.location) or name}"


def _chain_rows(plan: Plan, path: Sequence[Step]) -> list[Sequence[object]]:
    def direction(step: Step) -> str:
        return "backward from" if step.use and step.use.user is step.node else "forward from"

    def is_plain(step: Step) -> bool:
        return step.node.sig.expander.is_elementwise and not step.node.results[0].label

    rows: list[Sequence[object]] = []
    for (way, plain), run in itertools.groupby(path[1:], lambda step: (direction(step), is_plain(step))):
        steps = list(run)
        for node in [step.node for step in (steps[-1:] if plain and len(steps) > 1 else steps)]:
            choice, site = plan.choices[node], site_of(node)
            name = counted(len(steps), "elementwise op") if plain and len(steps) > 1 else node_name(plan, node)
            rows.append((way, name, (choice.results or choice.operands)[0], line_of(site)))
    if len(rows) > MAX_CHAIN:
        half = MAX_CHAIN // 2
        rows[half : -half + 1] = [("...", counted(len(rows) - MAX_CHAIN + 1, "more step"))]
    return rows


def _why_collective(plan: Plan, name: str) -> Explanation:
    origins, named = plan.origins, named_collectives(plan.program)
    groups = grouped(named)
    if name in KINDS:  # a bare kind stands for its dearest
        name = next((names[0] for names in groups if named[names[0]].kind == name), name)
    if name not in named:
        dearest = _listed([names[0] for names in groups])
        raise DTensorError(
            f"no collective is named {name!r}", f"The dearest are {dearest}." if named else "It has none."
        )
    collective, twins = named[name], next(names for names in groups if name in names)
    step, origin = collective.op, collective.op.origin
    at = f" at {line_of(collective.source)}" if collective.source else ""
    times = f" in {collective.count:,} runs" if collective.count > 1 else ""
    lines = [f"{name} over {'+'.join(collective.axes)}{at} sends {amount(collective.wire_bytes)} per device{times}."]
    if len(twins) > 1:
        lines[0] += f" It is one of {len(twins):,} alike, which send {amount(sent(named[x] for x in twins))}."
    axes = list(dict.fromkeys(axis.name for axis in step.attrs["axes"]))
    if isinstance(origin, Move):
        told, ends = _tell_move(origins, origin, axes)
    else:
        assert origin
        ends = [node for node in plan.choices if node.op is origin]
        told = _tell_op(origins, ends[0], axes) if ends else [f"It is part of {origin.place}."]
    if len(members := carried(plan.program, step)) > 1:
        names = [value_name(x.value) if isinstance(x, Move) else x.name for x in members[1:]]
        told += ["", f"The same bucket carries {_listed(names)}."]
    if not ends:
        return Explanation(lines + told)
    found, trials = removals(origins, step, ends)
    title = f"Each of these removes it, {trials.method}:"
    nothing = ["", f"No change to one annotation near it removes it and sends less ({trials.method})."]
    return Explanation(lines + told + (section(title, [(each,) for each in found]) or nothing), found)


def _tell_move(origins: Origins, move: Move, axes: list[str]) -> tuple[list[str], list[Node]]:
    plan, x = origins.plan, move.value
    maker, user = origins.makers[x], origins.node_of(move.user, x)
    taker = _place(plan, user) if user else str(move.user)
    lines = [f"{value_name(x)} ({x.type}) is {move.source}, and {taker} takes it as {move.target}."]
    if move.source.partial and maker.op:
        takes = ", ".join(map(str, plan.choices[maker].operands))
        lines.append(
            f"{_place(plan, maker)} takes {takes}, so each device has only a part of the {move.source.reduction}."
        )
    if move.user in plan.fallbacks:
        lines.append(f"{taker} has no sharding rule, so it runs replicated.")
    if leaving := [axis for axis in axes if axis in axes_of(plan.made[x])]:
        lines += ["", f"At {value_name(x)}:", *_chains(origins, maker, plan.made[x], leaving)]
    if user:
        choice = plan.choices[user]
        used = [axis for layout in choice.operands + choice.results for axis in axes_of(layout)]
        if annotation_of(user):
            lines += ["", f"At {node_name(plan, user)}:", f"The layout is fixed by {_annotation(plan, user)}."]
        elif arriving := [axis for axis in axes if axis in used]:
            lines += ["", f"At {node_name(plan, user)}, {_running(plan, user)}:"]
            lines += _chains(origins, user, move.target, arriving)
    return lines, [user, maker] if user else [maker]


def _tell_op(origins: Origins, node: Node, axes: list[str]) -> list[str]:
    choice = origins.plan.choices[node]
    lines = [f"It is part of {_place(origins.plan, node)}, {_running(origins.plan, node)}.", node.sig.expander.doc]
    finest = max(choice.operands + choice.results, key=lambda layout: layout.rank)
    return [*filter(None, lines), "", *_chains(origins, node, finest, axes)]


def _running(plan: Plan, node: Node) -> str:
    takes, gives, variant = plan.choices[node]
    sides = [", ".join(map(str, side)) for side in (takes, gives) if side]
    return f"which runs as {' -> '.join(sides)}{f' ({variant})' if variant else ''}"
