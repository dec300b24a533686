"""The report: one offline HTML page. This side gathers the data, and assets/report.js draws it."""

from __future__ import annotations

import base64
import functools
import gzip
import json
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2

from dtensor.frontends.stored.encoding import Table
from dtensor.ir.ops import Move, Op
from dtensor.passes.expansion.accounting import memory_profile
from dtensor.passes.planning.flow import Node
from dtensor.passes.speed import gc_paused
from dtensor.report.layers import layer_scopes
from dtensor.report.origins import WHOLE, Origins, Use, annotation_of, axes_of, fixes, node_name, site_of
from dtensor.report.summary import heading
from dtensor.report.text import line_of
from dtensor.report.traffic import grouped, named_collectives, purpose, served
from layouts.shards import ceil_div

if TYPE_CHECKING:
    from dtensor.program import Program

EXPLAINED_GROUPS = 6  # the dearest, whose suggestions are tried while the page is written
MEMORY_POINTS = 800


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("dtensor.report", "assets")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(name)


def page(program: Program) -> str:
    assets = resources.files("dtensor.report") / "assets"
    own = {
        name: (assets / name).read_text("utf-8")
        for name in ("report.css", "report.js", "dagre.min.js", "dagre.LICENSE")
    }
    with gc_paused():
        data, text = _packed(_data(program)), _packed(program.emit("text").splitlines())
    return template("report.html").render(heading=heading(program), assets=own, data=data, text=text)


def _packed(data: object) -> str:
    """In base 64, which no name in the data can break out of."""
    return base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 3, mtime=0)).decode()


def _data(program: Program) -> dict[str, Any]:
    plan, origins = program.plan, program.plan.origins
    takes = {node: origins.takes(node) for node in plan.choices}
    scopes = _display_order(origins, takes)
    if not any(scopes.values()):
        scopes = dict(zip(scopes, layer_scopes([node.sig for node in scopes]), strict=True))
    index = {node: i for i, node in enumerate(scopes)}
    of_op = {node.op: i for node, i in index.items() if node.op}
    words: Table[Any] = Table(str)

    def row(node: Node) -> list[Any]:
        choice, site, given = plan.choices[node], site_of(node), annotation_of(node)
        layout, value = (choice.results or choice.operands)[0], (node.results or node.operands)[0]
        kind = node.sig.kind if node.op else "result" if not node.results else "border" if node.operands else "input"
        axes = tuple(axes_of(layout))
        texts = (kind, value.type, layout, line_of(site), scopes[node], given or "", " ".join(axes))
        edges = [[index[origins.makers[x]], words(plan.made[x]), words(wanted)] for x, wanted, _ in takes[node]]
        return [node_name(plan, node), *map(words, texts), edges]

    def ends(step: Op) -> tuple[int | None, int | None]:
        """The node that a step of the program takes its data from, if it is a move, and the one that it serves."""
        if not isinstance(move := step.origin, Move):
            return None, of_op.get(move) if move else None
        maker = origins.makers[move.value]
        return index[maker], index[origins.node_of(move.user, move.value) or maker]

    named = named_collectives(program)
    groups = grouped(named)
    group_of = {name: i for i, names in enumerate(groups) for name in names}
    collectives = [
        [
            name,
            c.kind,
            "+".join(c.axes),
            c.wire_bytes,
            c.count,
            purpose(c.op),
            line_of(c.source),
            group_of[name],
            *ends(c.op),
        ]
        for name, c in named.items()
    ]
    nodes = [row(node) for node in scopes]
    axes = [*dict.fromkeys(name for mesh in plan.clusters for name in mesh.axis_names), WHOLE]
    return {
        "nodes": nodes,
        "words": words.rows,
        "causes": [[axis, _causes(origins, axis, index)] for axis in axes],
        "collectives": collectives,
        "answers": [[names[0], plan.why(names[0])] for names in groups[:EXPLAINED_GROUPS]],
        "memory": [[nbytes, position, of_op.get(op) if op else None] for nbytes, position, op in _memory(program)],
        "steps": len(program.body.ops),
    }


def _display_order(origins: Origins, takes: dict[Node, list[Use]]) -> dict[Node, str]:
    """Each node with its scope. An input and its casts come just before their first user, and share its scope."""
    scopes: dict[Node, str] = {}
    waiting: dict[Node, list[Node]] = {}
    results: dict[Node, list[Node]] = {}
    for node, uses in takes.items():
        if node.op is None and not node.results and uses:
            results.setdefault(origins.makers[uses[0].value], []).append(node)

    def own_scope(node: Node) -> str:
        site = site_of(node)
        return site.location.scope if site and site.location else ""

    for node, uses in takes.items():
        makers = [origins.makers[use.value] for use in uses]
        before = [each for maker in makers for each in waiting.pop(maker, ())]
        if node.results and (not node.operands or (before and len(node.operands) == 1 and not own_scope(node))):
            waiting[node] = [*before, node]
        elif node not in scopes and (node.results or node.operands):
            scopes.update(dict.fromkeys([*before, node, *results.get(node, ())], own_scope(node)))
    return scopes | {node: "" for nodes in waiting.values() for node in nodes}


def _causes(origins: Origins, axis: str, index: dict[Node, int]) -> list[int]:
    """For each node, the next one on the way to the annotation that `axis` comes from: itself there, or else -1."""
    causes = [-1] * len(index)
    for step in origins.walk([node for node in index if fixes(node, axis)], axis, outward=True):
        causes[index[step.node]] = index[(step.before or step).node]
    return causes


def _memory(program: Program) -> list[tuple[int, int, Op | None]]:
    """The highest point of each stretch of the program: its bytes, its position, and the graph's op."""
    profile = memory_profile(program.body)
    stride = ceil_div(len(profile), MEMORY_POINTS) or 1
    stretches = (range(start, min(start + stride, len(profile))) for start in range(0, len(profile), stride))
    peaks = [max(stretch, key=profile.__getitem__) for stretch in stretches]
    return [(profile[i], i, served(program.body.ops[i])) for i in peaks]
